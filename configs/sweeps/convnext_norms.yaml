# ConvNeXt: LayerNorm against BatchNorm, with and without the downsampling norms.
program: normzoo
method: grid
metric: {name: objective, goal: minimize}
command:
  - ${env}
  - accelerate
  - launch
  - --num_processes=1
  - --module
  - ${program}
  - train
  - --config=ablation_convnext.yaml
  - ${args}
parameters:
  model.norm: {values: [layernorm, batchnorm]}
  model.downsample_norm: {values: [true, false]}
  optim.lr: {values: [3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2, 1.0e-1]}
  seed: {values: [0, 1, 2]}
