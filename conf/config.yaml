# Defaults live in the dataclasses of asr_train/run/config.py; `python train.py --cfg job` prints them.
defaults:
  - asr_train_defaults
  - model: conformer_small
  - optim: adamw
  - schedule: inverse_sqrt
  - objective: supervised
  - tokenizer: null
  - precision: fp32
  - deepspeed: null
  - fsdp: null
  - _self_
