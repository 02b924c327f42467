# The base of the full CIFAR-10 recipes; by itself, a small ViT.
# Source: DeiT's augmentation and optimiser (Touvron et al., 2021), with a shift in place of its resized crop.
# Result: not run to completion.
model: {name: vit_mini_patch4_32_nz}
data: {name: cifar10}
augment: {crop: pad, flip: true, randaugment: 9, mixup: 0.8, cutmix: 1.0, erasing: 0.25}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.05, warmup_fraction: 0.03, clip_grad: 1.0}
train: {epochs: 300, batch_size: 256, label_smoothing: 0.1}
