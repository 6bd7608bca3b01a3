# @package _global_
defaults:
  - override /model: pretrained
  - override /schedule: linear

model:
  pretrained: nvidia/parakeet-tdt-0.6b-v3
  lora:
    rank: 8
text:
  case: lower
optim:
  lr: 1e-4 # the adapters get ten times this
schedule:
  warmup_steps: 5
data:
  step_seconds: 16
train:
  max_steps: 60
  grad_clip: 1
  validate_interval: 60
