# Post-norm with a heavier skip and smaller Xavier weights (Wang et al., 2022).
model: {norm: layernorm, placement: deepnorm, gate: none, init: xavier}
