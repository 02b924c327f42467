# CaiT-S24 on CIFAR-100. Meant for a GPU.
# Source: cait_s24.yaml, with the other data.
# Result: not run to completion.
extends: cait_s24.yaml
data: {name: cifar100}
