# One machine with 8 GPUs:
#   accelerate launch --config_file examples/launch/one-machine.yaml \
#     -m funit train --data animals/ --out my-translator --preset paper
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 8
