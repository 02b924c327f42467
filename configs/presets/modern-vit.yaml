# RMSNorm, q/k norms, SwiGLU, 2-D rotary positions and four registers.
model: {norm: rmsnorm, qk_norm: rmsnorm, swiglu: true, rope: true, registers: 4}
