# DiT-B/4 on ImageNet-100's pixels at 64 px. Meant for a GPU.
# Source: dit_cifar10.yaml, with a larger model and the classes of Tian et al. (2020).
# Result: not run to completion.
extends: dit_cifar10.yaml
model: {name: dit_b_4_nz, img_size: 64}
data: {name: imagenet, classes: imagenet100-cmc}
