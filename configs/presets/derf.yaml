# Dynamic erf in place of every norm (Chen et al., 2025).
model: {norm: derf}
