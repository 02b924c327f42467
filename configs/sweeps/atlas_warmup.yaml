# The atlas's study 1: who needs warmup, and how much? Each arm has rates around its own best and its own limit.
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
  - --config=atlas.yaml
  - --train.steps=600
  - ${args}
parameters:
  arm:
    values:
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 2.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 4.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 8.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 2.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 4.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 8.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 400, optim.lr: 2.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 400, optim.lr: 4.0e-3}
      - {model.placement: post, optim.name: adamw, optim.warmup_steps: 400, optim.lr: 8.0e-3}
      - {model.placement: post, optim.name: radamw, optim.warmup_steps: 0, optim.lr: 4.0e-3}
      - {model.placement: post, optim.name: radamw, optim.warmup_steps: 0, optim.lr: 8.0e-3}
      - {model.placement: post, optim.name: radamw, optim.warmup_steps: 0, optim.lr: 1.6e-2}
      - {model.placement: post, optim.name: radamw, optim.warmup_steps: 0, optim.lr: 3.2e-2}
      - {model.placement: post, optim.name: radamw, optim.warmup_steps: 0, optim.lr: 6.4e-2}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 2.0e-3}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 8.0e-3}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 1.28e-1}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 2.56e-1}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 2.0e-3}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 8.0e-3}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 1.28e-1}
      - {model.placement: pre, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 2.56e-1}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 1.25e-4}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 5.0e-4}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 2.0e-3}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 0, optim.lr: 5.12e-1}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 1.25e-4}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 5.0e-4}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 2.0e-3}
      - {model.placement: res-post, optim.name: adamw, optim.warmup_steps: 100, optim.lr: 5.12e-1}
  seed: {values: [0, 1, 2]}
