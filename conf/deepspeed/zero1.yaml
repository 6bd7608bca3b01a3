stage: 1
