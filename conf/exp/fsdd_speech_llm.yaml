# @package _global_
defaults:
  - override /model: speech_llm
  - override /schedule: linear

model:
  prompt: ":"
  stack: 10
  projector_width: 512
optim:
  lr: 1e-3
schedule:
  warmup_steps: 10
data:
  step_seconds: 7
train:
  max_epoch: 1
  grad_clip: 1
