# DiT-S/2 on CIFAR-100. Meant for a GPU.
# Source: dit_cifar10.yaml, with the other data.
# Result: not run to completion.
extends: dit_cifar10.yaml
data: {name: cifar100}
