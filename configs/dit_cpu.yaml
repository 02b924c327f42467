# A small DiT on CIFAR-10, in minutes on a CPU. Expect blurred shapes in the right colours.
# Result: validation loss 0.0387 in 15 min 19 s on 2 partly busy cores (docs/results.md has the method).
# Source: ours.
model: {name: dit_mini_4_nz, depth: 4}
data: {name: cifar10, val_size: 2000}
augment: {flip: true}
optim: {name: nmuon, lr: 4e-3, weight_decay: 0, schedule: linear, warmup_fraction: 0.03, clip_grad: 1.0}
train: {steps: 4000, batch_size: 64, ema: 0.99, eval_every: 1000, keep_checkpoints: 4}
diffusion: {objective: ddpm, sample_steps: 50, guidance: 2}
