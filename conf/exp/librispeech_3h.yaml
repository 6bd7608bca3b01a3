# @package _global_
# Three hours of open-vocabulary English: about twenty minutes on one core.
defaults:
  - override /model: conformer_small_v2
  - override /optim: muon
  - override /schedule: linear

optim:
  lr: 8e-3
  weight_decay: 0.1
train:
  max_epoch: 10
