# Like ablation.yaml, with a proxy of a DiT-S on images of 16 pixels.
# Source: ours.
# Result: validation loss 0.0660 in about 5 min on one core of a 2 GHz Xeon, in fp32.
proxy: 4
model: {name: dit_s_4_nz, img_size: 16}
data: {name: cifar10, holdout: 2000}
augment: {flip: true}
optim: {name: adamw, lr: 5e-4, betas: [0.9, 0.95], weight_decay: 0, schedule: wsd, warmup_steps: 30}
train: {steps: 600, batch_size: 64, eval_every: 10000}
diffusion: {grid_per_class: 0}
