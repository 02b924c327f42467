# A small ViT with a convolutional stem, q/k norms, SwiGLU, RoPE and value residuals, on CIFAR-10, in minutes on a CPU.
# Source: ours.
# Result: 85.8% test accuracy in 20 min 12 s on 2 slow cores in fp32, where it is quicker than vit_cpu (docs/results.md).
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
