# Fine-tunes timm's ImageNet weights for ViT-Tiny on Imagenette.
# Source: ours. Set model.pretrained to a run folder to start from your own weights.
# Result: not run to completion.
model: {name: vit_tiny_patch16_224_nz, pretrained: true, drop_path_rate: 0.1}
data: {name: imagenette-320}
augment: {crop: resized, min_scale: 0.35, flip: true}
optim: {name: adamw, lr: 5e-4, layer_decay: 0.75, warmup_fraction: 0.1, clip_grad: 1.0}
train: {epochs: 10, batch_size: 64, label_smoothing: 0.1}
