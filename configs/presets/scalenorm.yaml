# Pre-norm ScaleNorm with FixNorm (Nguyen and Salazar, 2019).
model: {norm: scalenorm, placement: pre, gate: none, fixnorm: true}
