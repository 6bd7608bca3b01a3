# @package _global_
# Three hours of open-vocabulary English, spelt in characters: about ten minutes on two cores.
defaults:
  - override /model: conformer_small
  - override /optim: muon
  - override /schedule: linear

optim:
  lr: 4e-3
  weight_decay: 0.1
schedule:
  warmup_steps: 100
train:
  max_epoch: 5
  log_interval: 50
checkpoint:
  metric: cer # this early, most words have a wrong letter, so the WER hardly tells models apart
  avg_nbest_model: 1 # the rate falls to 0, so the last checkpoint is well ahead of the others
