# LayerNorm after each sum, and no gate (Vaswani et al., 2017).
model: {norm: layernorm, placement: post, gate: none}
