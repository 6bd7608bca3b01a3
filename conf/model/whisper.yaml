# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
# The rate for training from scratch would destroy pretrained weights.
optim:
  lr: 5e-5
