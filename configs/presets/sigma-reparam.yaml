# Each matrix of a branch divided by its spectral norm, with a learned scalar (Zhai et al., 2023).
model: {sigma_reparam: true}
