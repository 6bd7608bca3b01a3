# @package _global_
# Any recogniser of transformers. One that has a family of its own, such as Whisper, gets that family's file instead.
model:
  family: pretrained
optim:
  name: adamw
  lr: 3e-5 # adapters and a new head get ten times this
schedule:
  name: inverse_sqrt
train:
  default_epochs: 5
