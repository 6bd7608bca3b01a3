# @package _global_
model:
  family: wav2vec2
  pretrained: facebook/wav2vec2-base-960h
# The rate for training from scratch would destroy pretrained weights.
optim:
  lr: 5e-5
