# A pre-norm and a post-norm stream that share their branches (Li et al., 2026).
model: {residual: siamese, placement: pre, gate: none}
