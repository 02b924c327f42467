program: normzoo
method: grid
command: ["${program}", train, --config=base.yaml, --model.norm=none, --optim.name=adamw, "${args}"]
parameters:
  model.init: {values: [xavier, fixup]}
  optim.lr: {values: [1.0e-2, 1.0e+30]}
  seed: {values: [0]}
