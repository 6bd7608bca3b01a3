defaults:
  - conformer_medium

deep_subsampling: true
separable_subsampling: false
subsampling_channels: 64
