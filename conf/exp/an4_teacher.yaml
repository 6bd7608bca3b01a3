# @package _global_
# The teacher of egs/an4_distill.
defaults:
  - an4_whisper

model:
  decoding_window: real
train:
  max_epoch: 3
  validate_interval: 1000
