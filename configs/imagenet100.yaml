# The base of the ImageNet-100 recipes; by itself, ViT-Tiny.
# Source: DeiT's recipe (Touvron et al., 2021) without repeated augmentation, at a quarter of its batch and
# learning rate and with clipping, on the 100 classes of Tian et al. (2020).
# Result: not run to completion.
model: {name: vit_tiny_patch16_224_nz}
data: {name: imagenet, classes: imagenet100-cmc}
augment: {crop: resized, flip: true, randaugment: 9, mixup: 0.8, cutmix: 1.0, erasing: 0.25}
optim: {name: adamw, lr: 2.5e-4, weight_decay: 0.05, warmup_fraction: 0.02, clip_grad: 1.0}
train: {epochs: 300, batch_size: 256, label_smoothing: 0.1}
