# Dynamic erf in place of every norm (Chen et al., 2025).
# The authors' DiT never zeroes its output layer, and its modulations only at size B: see model.zero_init.
model: {norm: derf}
