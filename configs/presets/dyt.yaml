# Dynamic Tanh in place of every norm (Zhu et al., 2025).
# The authors' DiT also drops the zero initialisation: for that, add model.zero_init=false.
model: {norm: dyt}
