# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
  # DPO and GRPO sample from the model, and one that was never fine-tuned writes well only on 30 s of audio.
  window: ${asr.if:${init_from.path},real,${asr.case:${objective.name},{dpo:full,grpo:full},real}}
optim:
  name: adamw
  lr: 1e-5 # the rate for training from scratch would destroy pretrained weights
schedule:
  name: inverse_sqrt
train:
  default_epochs: 5 # it learns a corpus in a few passes, and then starts to forget other speech
