# DDP on one machine. Set num_processes to its number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
mixed_precision: "no"  # train.precision decides
