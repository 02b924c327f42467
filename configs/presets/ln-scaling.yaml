# Pre-norm, divided by the square root of the block's index (Sun et al., 2025).
model: {placement: ln-scaling, gate: none}
