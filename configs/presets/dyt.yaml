# Dynamic Tanh in place of every norm (Zhu et al., 2025).
model: {norm: dyt}
