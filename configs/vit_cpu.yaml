# A small ViT on CIFAR-10, in minutes on a CPU.
# Source: ours.
# Result: 80.1% test accuracy in 8 min 0 s on 2 cores (docs/results.md has the method).
extends: convnext_cpu.yaml
model: {name: vit_micro_patch4_32_nz}
train: {epochs: 14}
