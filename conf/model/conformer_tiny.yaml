defaults:
  - conformer

subsampling_channels: 16
layers: 2
width: 64
heads: 2
feed_forward: 128
