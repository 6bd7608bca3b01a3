defaults:
  - conformer_tiny

ctc_weight: 0.2
transducer:
  width: 64
