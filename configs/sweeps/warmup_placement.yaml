# Which placement needs warmup, and how much?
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
  - --config=ablation.yaml
  - ${args}
parameters:
  model.placement: {values: [pre, post, res-post]}
  optim.warmup_steps: {values: [0, 30, 100, 300]}
  optim.lr: {values: [1.25e-4, 2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3]}
  seed: {values: [0, 1, 2]}
