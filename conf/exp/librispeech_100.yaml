# @package _global_
defaults:
  - override /model: conformer_medium
  - override /precision: auto
  - override /tokenizer: unigram

data:
  step_seconds: 640
train:
  max_epoch: 70
  accum_grad: auto
  log_interval: 100
checkpoint:
  keep_nbest_models: 10
  avg_nbest_model: 10
