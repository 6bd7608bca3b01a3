# @package _global_
model:
  family: wav2vec2
  pretrained: facebook/wav2vec2-base-960h
  lora:
    rank: auto
optim:
  name: adamw
  lr: auto
schedule:
  name: linear
train:
  default_epochs: auto
