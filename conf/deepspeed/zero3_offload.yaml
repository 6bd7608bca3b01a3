stage: 3
offload_optimizer: true
offload_param: true
