# Each block's values averaged with the first block's (Zhou et al., 2025).
model: {value_residual: true}
