# ViT-Tiny on CIFAR-100. Meant for a GPU.
# Source: vit_cifar10.yaml, with the other data.
# Result: not run to completion.
extends: vit_cifar10.yaml
data: {name: cifar100}
