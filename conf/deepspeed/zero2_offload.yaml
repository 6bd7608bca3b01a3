stage: 2
offload_optimizer: true
