# Does the difference between two placements hold as the proxy grows towards the real model?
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
  proxy: {values: [12, 6, 3]}
  model.placement: {values: [pre, post]}
  optim.lr: {values: [1.25e-4, 2.5e-4, 5.0e-4, 1.0e-3, 2.0e-3, 4.0e-3]}
  seed: {values: [0, 1, 2]}
