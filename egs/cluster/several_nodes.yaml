# On each node, with --num_processes counting the GPUs of all nodes:
#   accelerate launch --config_file egs/cluster/several_nodes.yaml --num_machines 2 --num_processes 16 \
#     --machine_rank RANK --main_process_ip FIRST_NODE train.py +exp=NAME output_dir=SHARED_FOLDER
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
rdzv_backend: static
same_network: true
main_process_port: 29500
num_machines: 2
num_processes: 16
