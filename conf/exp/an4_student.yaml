# @package _global_
# The control of egs/an4_distill.
defaults:
  - an4

text:
  case: lower
  remove_punctuation: true
train:
  max_epoch: null
  max_steps: 1200
  validate_interval: 200
checkpoint:
  metric: wer
