# One process on one GPU. Choose it with --gpu_ids; use --precision fp16 on GPUs from before Ampere.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
use_cpu: false
num_processes: 1
num_machines: 1
mixed_precision: bf16
