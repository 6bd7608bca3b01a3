# @package _global_
defaults:
  - override /model: wav2vec2
  - override /schedule: linear

model:
  dropout: 0
  specaugment:
    frequency_masks: 0
    time_width: 0
  # No gradient passes below the first layer that is trained, which saves a third of the time.
  freeze:
    - network.wav2vec2.feature_projection
    - network.wav2vec2.encoder.pos_conv_embed
    - network.wav2vec2.encoder.layer_norm
    - network.wav2vec2.encoder.layers.0
    - network.wav2vec2.encoder.layers.1
    - network.wav2vec2.encoder.layers.2
    - network.wav2vec2.encoder.layers.3
    - network.wav2vec2.encoder.layers.4
optim:
  lr: 2e-4
schedule:
  warmup_steps: 10
data:
  step_seconds: 10
train:
  max_steps: 140
  grad_clip: 1
