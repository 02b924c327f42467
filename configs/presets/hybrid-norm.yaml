# Norms on q, k and v, and post-norm between attention and the MLP (Zhuo et al., 2025).
model: {norm: rmsnorm, norm_eps: 1.0e-5, placement: hybrid, gate: none}
