stage: 2
