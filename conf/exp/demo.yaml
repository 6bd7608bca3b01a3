# @package _global_
defaults:
  - override /model: conformer_tiny
  - override /schedule: linear

optim:
  lr: 5e-3
schedule:
  warmup_steps: 100
data:
  train: exp/demo/data/train.jsonl
  valid: exp/demo/data/valid.jsonl
  step_seconds: 12
train:
  max_epoch: 34
  log_interval: 100
  validate_interval: 200
checkpoint:
  avg_nbest_model: 3
