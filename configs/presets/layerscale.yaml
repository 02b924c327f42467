# A small factor for each channel, set by the depth (Touvron et al., 2021).
model: {gate: layerscale, gate_init: auto}
