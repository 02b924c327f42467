# Post-norm in the first quarter of the blocks, then pre-norm (Li et al., 2024).
model: {placement: mix, gate: none}
