# An affine map set from the first batch, in place of each norm (Kingma and Dhariwal, 2018).
model: {norm: actnorm}
