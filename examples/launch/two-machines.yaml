# Two machines with 8 GPUs each. Run this on both, with --machine_rank 0 on the first and 1 on the
# second, and the first one's address on both:
#   accelerate launch --config_file examples/launch/two-machines.yaml \
#     --machine_rank 0 --main_process_ip ADDRESS \
#     -m funit train --data animals/ --out my-translator --preset paper
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16 # On both together.
main_process_port: 29500
rdzv_backend: static
same_network: true
