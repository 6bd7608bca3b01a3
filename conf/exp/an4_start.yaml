# @package _global_
# The model that egs/an4_dpo and egs/an4_grpo start from.
defaults:
  - an4

train:
  max_epoch: null
  max_steps: 700
  validate_interval: 200
checkpoint:
  avg_nbest_model: 3
