stage: 3
