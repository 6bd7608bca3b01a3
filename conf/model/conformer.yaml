# @package _global_
# A small Conformer as published, with CTC. Every conformer_* and transducer_* file builds on this one.
# A value in ${...} is derived from the keys that it names, unless you set it.
#   asr.if:CONDITION,THEN,ELSE       asr.case:VALUE,{CASE:THEN},ELSE
model:
  family: conformer
  width: 144
  transducer:
    width: 0
  # sherpa-onnx runs a transducer only on its own filterbanks. CTC has those of its source or teacher, or Kaldi's.
  features: ${asr.if:${model.transducer.width},sherpa,${asr.features_of:${init_from.path},${oc.select:objective.teacher,null},kaldi}}

# From random weights: Muon, at a rate of 1 / width that falls to 0. From trained weights: AdamW.
optim:
  name: ${asr.if:${init_from.path},adamw,muon}
  lr: ${asr.if:${init_from.path},1e-3,${asr.case:${optim.name},{muon:${asr.rate_for_width:${model.width}}},1e-3}}
  weight_decay: ${asr.if:${init_from.path},0.01,${asr.case:${optim.name},{muon:0.1},0.01}}
schedule:
  name: ${asr.if:${init_from.path},inverse_sqrt,linear}

# A transducer decodes with a beam. DPO and GRPO train only the CTC head, so then that one decodes.
decoding:
  method: ${asr.if:${model.transducer.width},${asr.case:${objective.name},{dpo:ctc_greedy,grpo:ctc_greedy},transducer_beam},greedy}
