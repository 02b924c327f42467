# ConvNeXt-pico on CIFAR-10, with the small stem and 3 × 3 kernels. Meant for a GPU.
# Source: timm's pico size; the learning rate, stem and kernels are ours; the rest is cifar10.yaml.
# Result: not run to completion.
extends: cifar10.yaml
model: {name: convnext_pico_nz, stem_type: small, patch_size: 1, kernel_sizes: 3, drop_path_rate: 0.1}
optim: {lr: 2e-3}
