defaults:
  - conformer_large

deep_subsampling: true
separable_subsampling: false
subsampling_channels: 64
