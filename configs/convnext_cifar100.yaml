# ConvNeXt-pico on CIFAR-100. Meant for a GPU.
# Source: convnext_cifar10.yaml, with the other data.
# Result: not run to completion.
extends: convnext_cifar10.yaml
data: {name: cifar100}
