# @package _global_
model:
  family: whisper
  pretrained: openai/whisper-tiny
  # DPO and GRPO sample from the model, and one that was never fine-tuned writes well only on 30 s of audio.
  window: ${asr.if:${init_from.path},real,${asr.case:${objective.name},{dpo:full,grpo:full},real}}
optim:
  name: adamw
  # A larger model needs a lower rate, and adapters a higher one.
  lr: ${asr.if:${oc.select:model.lora.rank,0},5e-4,${asr.case:${model.pretrained},{openai/whisper-tiny:5e-5,openai/whisper-base:3e-5,openai/whisper-small:2e-5},1e-5}}
schedule:
  name: linear
train:
  default_epochs: 5 # it learns a corpus in a few passes, and then starts to forget other speech
