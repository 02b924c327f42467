# Magneto: a second LayerNorm inside each branch, and larger Xavier weights (Wang et al., 2022).
model: {norm: layernorm, placement: subln, gate: none, init: xavier}
