# No norm; depth-scaled weights and embeddings (Huang et al., 2020).
model: {norm: none, gate: none, init: t-fixup}
