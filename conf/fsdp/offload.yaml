enabled: true
cpu_offload: true
