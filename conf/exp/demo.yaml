# @package _global_
defaults:
  - override /model: conformer_tiny
  - override /optim: muon
  - override /schedule: linear

optim:
  lr: 5e-3
  weight_decay: 0.1
schedule:
  warmup_steps: 100
data:
  train: exp/demo/data/train.jsonl
  valid: exp/demo/data/valid.jsonl
  step_seconds: 12
  keep_audio_mb: 200
train:
  max_epoch: 20
  log_interval: 100
  validate_interval: 200
checkpoint:
  avg_nbest_model: 3
