defaults:
  - conformer_small

ctc_weight: 0.2
transducer:
  width: 192
