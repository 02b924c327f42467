# CaiT-S24 on CIFAR-10 at patch 4: width 384, 24 + 2 blocks, LayerScale 1e-5. Meant for a GPU.
# Source: the model and its drop path are the CaiT paper's (Touvron et al., 2021); the rest is cifar10.yaml.
# Result: not run to completion. On a CPU, start with cait_cpu.yaml.
extends: cifar10.yaml
model: {name: cait_s24_224_nz, img_size: 32, patch_size: 4, drop_path_rate: 0.1}
optim: {lr: 5e-4}
train: {batch_size: 128}
