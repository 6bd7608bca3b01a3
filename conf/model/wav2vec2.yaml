# @package _global_
model:
  family: wav2vec2
  pretrained: facebook/wav2vec2-base-960h
optim:
  name: adamw
  lr: 5e-5 # the rate for training from scratch would destroy pretrained weights
schedule:
  name: inverse_sqrt
