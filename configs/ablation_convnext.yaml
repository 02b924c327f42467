# For comparing designs on a ConvNeXt. It has one stage, as the paper's isotropic models do: a downsampling layer
# would do much of the blocks' work.
# Source: ours.
# Result: validation loss 1.168, against 1.445 with one block; five seeds, by `compare --vary 'model.depths=[6],[1]'`.
extends: ablation.yaml
model: {name: convnext_tiny_nz, depths: [6], dims: [192], kernel_sizes: 3, depth: unset, class_token: unset}
optim: {lr: 8e-3}
