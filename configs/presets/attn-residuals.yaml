# Attention over all earlier branches' outputs (Kimi Team, 2026).
model: {residual: attn-residuals}
