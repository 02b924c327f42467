# FSDP2 on one machine. Set num_processes to its number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 4
mixed_precision: "no"  # train.precision decides
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
