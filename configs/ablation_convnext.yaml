# Like ablation.yaml, with a proxy of a ConvNeXt-T.
# Source: ours.
# Result: validation loss 1.370 and 51.0% accuracy in 64 s on one core, in bf16.
extends: ablation.yaml
model: {name: convnext_tiny_nz, stem_type: small, patch_size: 2, kernel_sizes: 3, global_pool: avg, class_token: null}
optim: {lr: 1e-3}
