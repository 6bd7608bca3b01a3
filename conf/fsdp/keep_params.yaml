enabled: true
reshard_after_forward: false
