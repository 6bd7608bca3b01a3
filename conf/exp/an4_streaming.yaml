# @package _global_
defaults:
  - an4

model:
  streaming: true
  layers: 5
  ctc_weight: 0.5
  transducer:
    width: 128
    # With the lower rate below, these two keep the predictor from learning the 857 sentences by heart.
    context: 1
    predictor_drop: 0.4
  specaugment:
    time_masks_per_second: 1.5
    time_width: 12
optim:
  lr_scales: {transducer: 0.2}
data:
  step_seconds: 64 # enough to share between two processes
train:
  max_epoch: 135
  validate_interval: 400
decoding:
  method: greedy
checkpoint:
  avg_nbest_model: 3
