# accelerate launch --config_file egs/cluster/one_node.yaml --num_processes 8 train.py +exp=NAME
# Engine and precision belong to the run's config, so one file serves DDP, FSDP2 and DeepSpeed.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
