# @package _global_
defaults:
  - an4

init_from:
  path: exp/an4
  excludes: [decoder]
model:
  decoder_layers: 2
  ctc_weight: 0.5
optim:
  lr: 3e-3
  lr_scales: {encoder: 0.25}
schedule:
  warmup_steps: 50
train:
  max_epoch: 6
