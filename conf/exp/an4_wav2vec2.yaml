# @package _global_
defaults:
  - override /model: wav2vec2
  - override /schedule: linear

model:
  dropout: 0
optim:
  lr: 5e-5
schedule:
  warmup_steps: 5
data:
  step_seconds: 10
train:
  max_steps: 60
  grad_clip: 1
