# Given to the launcher in place of the user's default file, whose GPUs, engine and precision are for other programs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
mixed_precision: "no"
