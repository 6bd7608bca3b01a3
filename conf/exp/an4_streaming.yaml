# @package _global_
defaults:
  - an4

model:
  streaming: true
  layers: 5
  ctc_weight: 0.4
  transducer:
    width: 128
  specaugment:
    time_masks_per_second: 1.5
    time_width: 12
data:
  step_seconds: 64 # enough to share between two processes
train:
  max_epoch: 135
  validate_interval: 400
checkpoint:
  avg_nbest_model: 3
