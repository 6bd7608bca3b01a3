# @package _global_
defaults:
  - override /model: conformer_large
  - override /precision: auto
  - override /tokenizer: unigram

tokenizer:
  vocab_size: 5000
data:
  step_seconds: 2400
train:
  max_epoch: 60
  accum_grad: auto
  log_interval: 100
checkpoint:
  keep_nbest_models: 10
  avg_nbest_model: 10
