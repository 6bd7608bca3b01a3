# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
optim:
  name: adamw
  lr: 1e-5 # the rate for training from scratch would destroy pretrained weights
schedule:
  name: inverse_sqrt
train:
  default_epochs: 5 # it learns a corpus in a few passes, and then starts to forget other speech
