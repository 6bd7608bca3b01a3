# @package _global_
# Mini LibriSpeech, or a sample of it: for trying out the recipe on a CPU.
defaults:
  - override /model: conformer_small
  - override /schedule: linear

schedule:
  warmup_steps: 100
data:
  valid_share: 0.1
  step_seconds: 25
train:
  max_epoch: 10
  log_interval: 50
checkpoint:
  metric: cer
  avg_nbest_model: 2
