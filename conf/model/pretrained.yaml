# @package _global_
model:
  family: pretrained
# The rate for training from scratch would destroy pretrained weights. Adapters and a new head get ten times this.
optim:
  lr: 3e-5
train:
  default_epochs: 5
