# A small ConvNeXt on CIFAR-10, in minutes on a CPU.
# Source: ours.
model: {name: convnext_micro_nz}
data: {name: cifar10}
augment: {crop: pad, padding: 2, flip: true}
optim: {name: nmuon, lr: 8e-3, weight_decay: 0.1, schedule: linear, warmup_fraction: 0.05}
train: {epochs: 16, batch_size: 256, label_smoothing: 0.1}
