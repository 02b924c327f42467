# Four residual streams with learned mixing (Zhu et al., 2025).
model: {residual: hyper-connections}
