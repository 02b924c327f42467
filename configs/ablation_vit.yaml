# The base for comparing ViT's blocks, and of the atlas: ablation.yaml with a quicker stem and head.
# The embedding's norm stops the quick stem from outgrowing the branches.
# Source: ours.
# Result: validation loss 1.093 and 60.9% accuracy over five seeds, in fp32. One block does better still (docs/atlas.md).
extends: ablation.yaml
model: {embed_norm: layernorm}
optim: {lr: 6.25e-5, stem_lr_factor: 32, head_lr_factor: 32}
