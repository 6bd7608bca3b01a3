# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
  lora:
    rank: auto
optim:
  name: adamw
  lr: auto
schedule:
  name: linear
train:
  default_epochs: auto
