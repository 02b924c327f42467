# RMSNorm in place of every norm (Zhang and Sennrich, 2019).
model: {norm: rmsnorm}
