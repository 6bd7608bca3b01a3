defaults:
  - conformer_large

decoder_layers: 0
ctc_weight: 0.2
transducer:
  width: 512
