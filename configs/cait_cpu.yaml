# A small CaiT on CIFAR-10, in minutes on a CPU.
# Source: ours.
# Result: 79.8% test accuracy in 7 min 25 s on 2 cores (docs/results.md has the method).
extends: convnext_cpu.yaml
model: {name: cait_micro_patch4_32_nz}
train: {epochs: 10}
