# The sandwich, with a norm on the embeddings too (Kim et al., 2025).
model: {norm: layernorm, placement: sandwich, gate: none, embed_norm: true}
