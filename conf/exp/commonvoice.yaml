# @package _global_
defaults:
  - override /model: conformer_medium
  - override /precision: auto

text:
  unicode: NFKC
  case: lower
  remove_punctuation: true
data:
  step_seconds: 400
  max_seconds: 20
train:
  max_epoch: 60
  accum_grad: auto
  log_interval: 100
checkpoint:
  keep_nbest_models: 10
  avg_nbest_model: 10
  metric: cer
