# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
# The rate for training from scratch would destroy pretrained weights.
optim:
  lr: 1e-5
# It learns a corpus in a few passes, and then starts to forget other speech.
train:
  default_epochs: 5
