# @package _global_
defaults:
  - an4

model:
  streaming: true
  self_attention: true
  ctc_weight: 0.3
  transducer:
    width: 128
    warmup_steps: 300
