# A small ViT on scikit-learn's digits: no download, and done in seconds.
# Source: ours.
# Result: 97.2% on the held-out digits in 28 s on 2 cores (docs/results.md has the method).
model: {name: vit_micro_patch4_32_nz, patch_size: 4}
data: {name: digits}
augment: {mixup: 0.2}
optim: {lr: 3e-3, warmup_fraction: 0.1, clip_grad: 1.0}
train: {epochs: 30, batch_size: 64, label_smoothing: 0.1}
