# Several machines that share a file system. Start it on each, with its own rank:
#   accelerate launch --config_file multi_machine.yaml --machine_rank R --main_process_ip HOST train.py ...
# num_processes counts the GPUs of all machines together.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
use_cpu: false
num_machines: 2
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'
