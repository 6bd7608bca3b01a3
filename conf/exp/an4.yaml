# @package _global_
defaults:
  - override /model: conformer
  - override /optim: muon
  - override /schedule: linear
  - override /tokenizer: bpe

# Enough for each of AN4's words to be one token, which leaves nothing to misspell and allows 80 ms frames.
tokenizer:
  vocab_size: 200
model:
  mel_bins: 40
  subsampling: 8
  subsampling_channels: 32
  layers: 4
  width: 96
  self_attention: false # with 38 minutes of speech it costs time and gains nothing
  feed_forward: 256
  macaron: false
  kernel: 5
  dropout: 0.1
  specaugment:
    frequency_width: 6
    frequency_warp: 2
    time_warp: 10
optim:
  lr: 8e-3
  weight_decay: 0.1
schedule:
  warmup_steps: 130
data:
  train: exp/an4/data/train.jsonl
  valid: exp/an4/data/valid.jsonl
  step_seconds: 32
  keep_audio_mb: 500
  augment:
    speeds: [0.85, 1.0, 1.15]
train:
  max_epoch: 30
  log_interval: 100
  validate_interval: 500
checkpoint:
  metric: loss # steadier than the error rate of 513 words
  avg_nbest_model: 1 # with a rate that falls to 0, an average was no better
