# Res-post norms that start at 0, and scaled cosine attention (Liu et al., 2022).
model: {norm: layernorm, placement: res-post, gate: none, after_norm_init: 0, qk_norm: cosine}
