# DiT-S/2 on CIFAR-10's pixels. Meant for a GPU.
# Source: DiT's recipe (Peebles and Xie, 2023), without its autoencoder.
# Result: not run to completion.
model: {name: dit_s_2_nz}
data: {name: cifar10}
augment: {flip: true}
optim: {name: adamw, lr: 1e-4, weight_decay: 0, schedule: constant}
train: {steps: 400000, batch_size: 256, ema: 0.9999, eval_every: 10000}
diffusion: {objective: ddpm, sample_steps: 250, guidance: 1.5}
