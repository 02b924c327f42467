model: {name: vit_micro_patch4_32_nz, embed_dim: 8, depth: 1, num_heads: 2, mlp_ratio: 1.0, embed_norm: layernorm}
data: {name: digits, root: /data, holdout: 50}
optim: {lr: 1e-2, eps: 1e-4}
train: {steps: 6, batch_size: 8, precision: fp32, threads: 1, keep_checkpoints: 1}
monitor: {every: off}
log: {wandb: disabled, report: false}
