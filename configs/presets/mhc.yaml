# Hyper-connections with doubly stochastic mixing (Xie et al., 2025).
model: {residual: mhc}
