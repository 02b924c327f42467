# Attention logits held within ±50 by a tanh (Gemma Team, 2024).
model: {attn_soft_cap: 50}
