# A small ConvNeXt on CIFAR-10, in minutes on a CPU.
# Source: ours.
# Result: 86.2% test accuracy in 7 min 3 s on 2 cores (docs/results.md has the method).
model: {name: convnext_micro_nz}
data: {name: cifar10}
augment: {crop: pad, padding: 2, flip: true}
optim: {name: nmuon, lr: 8e-3, weight_decay: 0.1, schedule: linear, warmup_fraction: 0.05}
train: {epochs: 16, batch_size: 256, label_smoothing: 0.1}
