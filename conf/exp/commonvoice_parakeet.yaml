# @package _global_
defaults:
  - override /model: pretrained
  - override /schedule: linear

model:
  pretrained: nvidia/parakeet-ctc-0.6b
  new_head: true
  dropout: 0.0
  lora:
    rank: 8
text:
  unicode: NFKC
  case: lower
  remove_punctuation: true
optim:
  lr: 1e-4 # the adapters get ten times this
  lr_scales: {network.ctc_head: 100}
schedule:
  warmup_steps: 10
data:
  step_seconds: 12
train:
  max_epoch: 4
  grad_clip: 1
checkpoint:
  metric: cer
  avg_nbest_model: 1
