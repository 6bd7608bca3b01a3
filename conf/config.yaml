# Defaults live in the dataclasses of asr_train/run/config.py; `python train.py --cfg job` prints them.
# For a Conformer from scratch, asr_train/run/starting_point.py chooses the optimizer, its rate and the schedule.
# If no model is named, it also adds a transducer, which makes the default the same as model=transducer_small_v2.
defaults:
  - asr_train_defaults
  - model: conformer_small_v2
  - optim: adamw
  - schedule: inverse_sqrt
  - objective: supervised
  - tokenizer: null
  - precision: fp32
  - deepspeed: null
  - fsdp: null
  - _self_
