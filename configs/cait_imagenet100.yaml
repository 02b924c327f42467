# CaiT-XXS24 on ImageNet-100 at 224 px. Meant for a GPU.
# Source: the model and its drop path are the CaiT paper's (Touvron et al., 2021); the rest is imagenet100.yaml.
# Result: not run to completion.
extends: imagenet100.yaml
model: {name: cait_xxs24_224_nz, drop_path_rate: 0.05}
