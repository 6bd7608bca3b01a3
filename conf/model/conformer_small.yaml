# Chosen for the lowest error rate in a given time on open-vocabulary speech; see benchmarks/README.md.
defaults:
  - conformer

deep_subsampling: true
width: 128
feed_forward: 384
macaron: false
kernel: 7
dropout: 0.0
specaugment:
  frequency_masks: 1
  frequency_width: 12
  time_masks_per_second: 0.15
  frequency_warp: 4
  time_warp: 8
