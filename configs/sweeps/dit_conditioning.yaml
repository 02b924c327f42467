# DiT's four ways to take in the time step and the class.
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
  - --config=study.yaml
  - --model.name=dit_micro_4_nz
  - --optim.weight_decay=0
  - --diffusion.grid_per_class=0
  - ${args}
parameters:
  model.conditioning: {values: [adaln-zero, adaln, cross-attention, in-context]}
  optim.lr: {values: [1.0e-3, 3.0e-3, 1.0e-2, 3.0e-2]}
  seed: {values: [0, 1, 2]}
