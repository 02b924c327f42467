# ViT-Small on ImageNet-100 at 224 px. Meant for a GPU.
# Source: DeiT-S and its drop path (Touvron et al., 2021); the rest is imagenet100.yaml.
# Result: not run to completion.
extends: imagenet100.yaml
model: {name: vit_small_patch16_224_nz, drop_path_rate: 0.1}
