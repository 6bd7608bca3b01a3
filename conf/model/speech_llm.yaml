# @package _global_
model:
  family: speech_llm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  encoder: openai/whisper-tiny
optim:
  name: adamw
  lr: 1e-3
schedule:
  name: inverse_sqrt
