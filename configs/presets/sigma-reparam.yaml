# No norm; each matrix of a branch divided by its spectral norm, with a learned scalar (Zhai et al., 2023).
# The authors also treat the patch embedding so.
model: {norm: none, sigma_reparam: true}
