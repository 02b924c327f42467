# LayerNorm without bias on queries and keys (Wortsman et al., 2023).
model: {qk_norm: layernorm-nobias}
