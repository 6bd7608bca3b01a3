# @package _global_
defaults:
  - override /model: whisper
  - override /schedule: linear

model:
  lora:
    rank: 8
text:
  unicode: NFKC
  case: lower
  remove_punctuation: true
optim:
  lr: 1e-3
schedule:
  warmup_steps: 5
data:
  step_seconds: 30
train:
  max_epoch: 2
  grad_clip: 1
checkpoint:
  metric: cer
  avg_nbest_model: 1
