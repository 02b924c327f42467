program: normzoo
method: grid
command: ["${program}", train, --config=base.yaml, "${args}"]
parameters:
  preset: {values: [pre-ln, qk-norm]}
  seed: {values: [0]}
