# LayerNorm before and after each branch (Ding et al., 2021).
model: {norm: layernorm, placement: sandwich, gate: none}
