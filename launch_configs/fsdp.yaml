# One process per GPU, with parameters, gradients and optimizer state sharded (FSDP2). Give --num_processes N.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
use_cpu: false
num_processes: 2
num_machines: 1
mixed_precision: bf16
