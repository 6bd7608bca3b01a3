# What a command runs if it chooses nothing else. `asr-train train --cfg job` prints every value.
# The model's file also gives the optimizer and the schedule: see model/conformer.yaml for this one.
# A key that no file sets has the default that docs/settings.md lists.
#
# Without `model=`, two settings choose another model file:
# - `init_from.path` takes the file of its source's family, and the source's model section but for what that froze.
# - `model.family` takes that family's file, or model/custom.yaml for a class of your own.
defaults:
  - asr_train_defaults
  - _self_
  - model: transducer_small
  - optim: null
  - schedule: null
  - objective: supervised
  - tokenizer: null
  - precision: fp32
  - deepspeed: null
  - fsdp: null

data:
  # A fine-tune without data.valid holds out enough for a verdict.
  valid_share: ${asr.if:${data.valid},0.0,${asr.if:${init_from.path},auto,${asr.if:${oc.select:model.pretrained,null},auto,0.0}}}
checkpoint:
  avg_nbest_model: ${asr.at_most:5,${checkpoint.keep_nbest_models}}
schedule:
  # That of your own DeepSpeed JSON, if it states one.
  warmup_steps: ${asr.deepspeed_warmup:${deepspeed.config},auto}
