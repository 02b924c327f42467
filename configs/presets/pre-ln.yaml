# LayerNorm before each branch, and no gate (Xiong et al., 2020).
model: {norm: layernorm, placement: pre, gate: none}
