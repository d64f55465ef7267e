# One process per GPU, with DDP. Give --num_processes N for N GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
use_cpu: false
num_processes: 2
num_machines: 1
mixed_precision: bf16
