# An affine map in place of each norm, with LayerScale (Touvron et al., 2021).
model: {norm: affine, gate: layerscale, gate_init: auto}
