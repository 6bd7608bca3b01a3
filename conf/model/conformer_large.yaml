defaults:
  - conformer

deep_subsampling: true
subsampling_channels: 64
layers: 15
width: 512
heads: 8
feed_forward: 2048
kernel: 31
decoder_layers: 6
ctc_weight: 0.3
specaugment:
  frequency_width: 27
  time_width: 40
