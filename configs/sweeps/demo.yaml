# Pre-norm against post-norm, with and without warmup, on digits: no download.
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
  - --config=quickstart.yaml
  - --model.depth=6
  - --model.embed_dim=32
  - --optim.clip_grad=off
  - --train.steps=150
  - --train.eval_every=150
  - ${args}
parameters:
  model.placement: {values: [pre, post]}
  optim.warmup_steps: {values: [0, 75]}
  optim.lr: {values: [1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2, 1.0e-1]}
  seed: {values: [0, 1, 2]}
