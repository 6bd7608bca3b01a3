# @package _global_
defaults:
  - override /model: whisper
  - override /schedule: linear

model:
  language: en
text:
  case: lower
optim:
  lr: 5e-5
schedule:
  warmup_steps: 10
data:
  step_seconds: 16
train:
  max_epoch: 1
  grad_clip: 1
