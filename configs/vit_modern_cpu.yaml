# A small ViT with a convolutional stem, q/k norms, SwiGLU, RoPE and value residuals, on CIFAR-10, in minutes on a CPU.
# Source: ours.
# Result: 86.1% test accuracy in 9 min 28 s on 2 cores without bf16, where vit_cpu takes 14 min 37 s (docs/results.md).
extends: vit_cpu.yaml
model:
  patch_size: 8
  stem_type: conv
  embed_dim: 96
  depth: 3
  num_heads: 3
  mlp_ratio: 3
  class_token: false
  global_pool: avg
  qk_norm: rmsnorm
  swiglu: true
  rope: true
  value_residual: true
