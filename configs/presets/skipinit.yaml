# No norm, and a scalar at 0 for each branch (De and Smith, 2020).
model: {norm: none, gate: skipinit}
