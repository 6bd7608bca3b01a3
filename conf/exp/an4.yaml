# @package _global_
defaults:
  - override /schedule: linear

optim:
  lr: 2e-3
schedule:
  warmup_steps: 300
data:
  train: exp/an4/data/train.jsonl
  valid: exp/an4/data/valid.jsonl
  step_seconds: 20
train:
  max_epoch: 36
  log_interval: 50
