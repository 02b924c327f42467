# Over which learning rates does each norm train?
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
  model.norm: {values: [layernorm, rmsnorm, scalenorm, dyt, derf]}
  optim.lr: {values: [1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2]}
  seed: {values: [0, 1, 2]}
