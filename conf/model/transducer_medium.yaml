defaults:
  - conformer_medium

decoder_layers: 0
ctc_weight: 0.2
transducer:
  width: 320
