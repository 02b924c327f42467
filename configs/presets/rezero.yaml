# No norm, and a scalar at 0 for each block (Bachlechner et al., 2020).
model: {norm: none, gate: rezero}
