# Norms on q, k and v, and post-norm between attention and the MLP (Zhuo et al., 2025).
# It keeps the family's initialisation. The authors use Megatron's, with a deviation of 1 / √(2.5 × width).
model: {norm: rmsnorm, norm_eps: 1.0e-5, placement: hybrid, gate: none}
