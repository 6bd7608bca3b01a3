# @package _global_
# Any recogniser of transformers. One that has a family of its own, such as Whisper, gets that family's file instead.
model:
  family: pretrained
  lora:
    rank: auto
optim:
  name: adamw
  lr: auto
schedule:
  name: linear
train:
  default_epochs: auto
