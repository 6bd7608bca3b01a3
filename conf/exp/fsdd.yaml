# @package _global_
defaults:
  - override /model: conformer_tiny
  - override /schedule: linear
  - override /tokenizer: bpe

# Enough for each digit to be one token: the shortest clips have fewer frames than their words have letters.
tokenizer:
  vocab_size: 100
optim:
  lr: 3e-3
schedule:
  warmup_steps: 100
data:
  train: exp/fsdd/data/train.jsonl
  valid: exp/fsdd/data/valid.jsonl
  step_seconds: 15
train:
  max_epoch: 35
  log_interval: 50
