# A sigmoid gate on each channel of the heads' output (Qiu et al., 2025).
model: {attn_gate: channel}
