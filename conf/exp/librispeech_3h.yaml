# @package _global_
# Three hours of open-vocabulary English, in under two hours on one recent core.
defaults:
  - override /model: transducer_small
  - override /optim: muon
  - override /schedule: linear

# Over many epochs the default model overfits three hours, so this deeper one is regularised more.
model:
  layers: 6
  ctc_weight: 0.4
  consistency_weight: 0.1
  specaugment:
    frequency_masks: 2
    time_masks_per_second: 1.0
    frequency_warp: 5
optim:
  lr: 8e-3
  weight_decay: 0.1
data:
  step_seconds: 45
  augment:
    speeds: [0.85, 0.92, 1.0, 1.08, 1.15]
train:
  max_epoch: 40
  validate_interval: 1200
checkpoint:
  metric: cer # most words have a wrong letter, so the WER hardly tells models apart
