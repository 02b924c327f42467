# ViT-Tiny on CIFAR-10 at patch 4. Meant for a GPU.
# Source: DeiT-Ti and its drop path (Touvron et al., 2021); the rest is cifar10.yaml.
# Result: not run to completion.
extends: cifar10.yaml
model: {name: vit_tiny_patch16_224_nz, patch_size: 4, drop_path_rate: 0.1}
