# A small DiT that learns to draw digits: no download, and done in a minute or two.
# Source: ours.
# Result: validation loss 0.0805 in 1 min 21 s on 2 cores (docs/results.md has the method).
model: {name: dit_micro_2_nz}
data: {name: digits}
optim: {name: nmuon, lr: 5e-3, weight_decay: 0, schedule: linear, warmup_fraction: 0.03, clip_grad: 1.0}
train: {steps: 1500, batch_size: 64, ema: 0.99, eval_every: 500}
diffusion: {objective: ddpm, sample_steps: 50, guidance: 2}
