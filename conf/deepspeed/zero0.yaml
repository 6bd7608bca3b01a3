stage: 0
