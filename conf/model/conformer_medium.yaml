defaults:
  - conformer

deep_subsampling: true
subsampling_channels: 64
layers: 12
width: 256
heads: 4
feed_forward: 1024
kernel: 31
decoder_layers: 6
ctc_weight: 0.3
specaugment:
  frequency_width: 27
  time_width: 40
