# @package _global_
defaults:
  - an4

model:
  subsampling_channels: 48
  layers: 5
  consistency_weight: 0.2
  specaugment:
    time_masks_per_second: 1.5
    time_width: 12
optim:
  lr: 6e-3
train:
  max_epoch: 100
  validate_interval: 250
checkpoint:
  avg_nbest_model: 5
