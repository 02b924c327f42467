# Attention over the sums of eight groups of branches (Kimi Team, 2026).
model: {residual: attn-residuals, residual_groups: 8}
