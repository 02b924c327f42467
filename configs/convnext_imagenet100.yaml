# ConvNeXt-T on ImageNet-100 at 224 px. Meant for a GPU.
# Source: Liu et al. (2022), with their rate scaled by the square root of the batch; the rest is imagenet100.yaml.
# Result: not run to completion.
extends: imagenet100.yaml
model: {name: convnext_tiny_nz, drop_path_rate: 0.1}
optim: {lr: 1e-3, warmup_fraction: 0.067}
train: {ema: 0.9999}
