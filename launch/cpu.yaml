# Two DDP processes on a machine without a GPU. Accelerate starts several only for MULTI_GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_port: 0  # any free one
mixed_precision: "no"  # train.precision decides
