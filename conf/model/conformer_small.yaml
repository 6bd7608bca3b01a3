family: conformer
subsampling_channels: 32
layers: 4
width: 144
heads: 4
feed_forward: 576
