# @package _global_
defaults:
  - override /model: conformer
  - override /optim: adamw
  - override /schedule: linear
  - override /tokenizer: bpe

# Enough for each digit to be one token: the shortest clips have fewer frames than their words have letters.
tokenizer:
  vocab_size: 100
model:
  layers: 3
  width: 96
  heads: 2
  feed_forward: 256
  subsampling_channels: 24
  normalise_each_bin: false # in a clip of one short word, the mean spectrum is the vowel
  specaugment:
    frequency_width: 8
optim:
  lr: 2e-3
schedule:
  warmup_steps: 100
data:
  train: exp/fsdd/data/train.jsonl
  valid: exp/fsdd/data/valid.jsonl
  step_seconds: 15
train:
  max_epoch: 25
  log_interval: 50
