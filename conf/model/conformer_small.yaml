family: conformer
deep_subsampling: true
width: 96
feed_forward: 256
macaron: false
kernel: 7
dropout: 0.0
specaugment:
  frequency_width: 12
  time_masks_per_second: 0.6
