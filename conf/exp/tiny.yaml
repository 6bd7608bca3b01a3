# @package _global_
# A very small model for trying out data and settings.
defaults:
  - override /model: conformer_tiny

optim:
  lr: 3e-3
schedule:
  warmup_steps: 50
data:
  step_seconds: 20
