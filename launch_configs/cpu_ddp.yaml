# Two CPU processes over gloo. Takes --num_processes N and --main_process_port P.
# Accelerate's MULTI_CPU starts a single process unless MPI is there. MULTI_GPU starts them all through torchrun,
# and GPU ids that name no GPU keep them on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: '-1,-1'
use_cpu: false
num_processes: 2
num_machines: 1
mixed_precision: 'no'
