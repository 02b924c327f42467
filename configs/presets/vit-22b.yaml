# Parallel blocks, q/k norms, no centring, and no bias in norms or qkv (Dehghani et al., 2023).
model: {norm: rmsnorm, placement: parallel, gate: none, qk_norm: rmsnorm, qkv_bias: false}
