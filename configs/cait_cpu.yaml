# A small CaiT on CIFAR-10, in minutes on a CPU.
# Source: ours.
extends: convnext_cpu.yaml
model: {name: cait_micro_patch4_32_nz}
train: {epochs: 10}
