defaults:
  - conformer_small_v2

ctc_weight: 0.2
transducer:
  width: 192
