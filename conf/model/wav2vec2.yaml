# @package _global_
model:
  family: wav2vec2
  pretrained: facebook/wav2vec2-base-960h
optim:
  name: adamw
  # The rate for training from scratch would destroy pretrained weights, but adapters need it.
  lr: ${asr.if:${oc.select:model.lora.rank,0},1e-3,5e-5}
schedule:
  name: inverse_sqrt
