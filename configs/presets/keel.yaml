# Post-norm with a skip of 2L and a norm before the branch too (Chen and Wei, 2026).
model: {norm: rmsnorm, placement: keel, gate: none}
