# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
  # A model that is to be decoded without padding must learn that.
  window: ${asr.case:${oc.select:model.decoding_window,full},{real:real},sparse}
  lora:
    rank: auto
optim:
  name: adamw
  lr: auto
schedule:
  name: linear
train:
  default_epochs: auto
