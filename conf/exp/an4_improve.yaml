# @package _global_
# The control of egs/an4_dpo and egs/an4_grpo.
defaults:
  - an4

optim:
  lr: 1e-3
schedule:
  warmup_steps: 10
train:
  max_epoch: null
  max_steps: 300
  log_interval: 20
  validate_interval: 50
  validate_first: true
checkpoint:
  metric: wer
