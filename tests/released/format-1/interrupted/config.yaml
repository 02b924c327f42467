preset: null
applied_preset: null
imports:
- mine.py
seed: 0
model:
  name: vit_micro_patch4_32_nz
  pretrained: false
  img_size: 8
  embed_dim: 8
  depth: 1
  num_heads: 2
  mlp_ratio: 1.0
  norm: released-gain
  placement: pre
  gate: none
data:
  name: folder
  root: /data/images
  download: true
  mirror: null
  classes: null
  class_seed: null
  train_size: null
  per_class: null
  holdout: null
  val_split: null
  val_size: null
  subset_seed: 0
  crop_pct: 1.0
  cache: null
  workers: null
  on_error: stop
augment:
  crop: none
  padding: 4
  min_scale: 0.08
  flip: false
  randaugment: null
  erasing: null
  mixup: null
  cutmix: null
optim:
  name: adamw
  lr: 0.01
  min_lr: 0.0
  schedule: cosine
  warmup_steps: null
  warmup_epochs: null
  warmup_fraction: null
  weight_decay: 0.05
  independent_decay: false
  layer_decay: null
  clip_grad: null
  betas: null
  eps: 0.0001
  momentum: null
train:
  epochs: null
  steps: 6
  batch_size: 8
  accumulation: 1
  label_smoothing: 0.0
  z_loss: 0.0
  ema: 0.9
  precision: fp32
  compile: false
  threads: 1
  grad_checkpointing: false
  eval_every: null
  checkpoint_every: 1000
  checkpoint_minutes: 15.0
  keep_checkpoints: 1
monitor:
  every: null
  sharpness: false
  stop_collapsed_after: null
log:
  every: 10
  wandb: disabled
  report: false
  project: null
  entity: null
  group: null
  name: null
  tags: []
