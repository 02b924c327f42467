# No norm; depth-scaled and zeroed weights, with scalar biases and gains (Zhang et al., 2019).
model: {norm: none, gate: none, init: fixup}
