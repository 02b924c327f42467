# Extra norms after attention and inside the MLP, and head gains (Shleifer et al., 2021).
model: {norm: layernorm, placement: normformer, gate: none}
