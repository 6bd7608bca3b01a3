# @package _global_
# Three hours of open-vocabulary English, with the default settings: about twenty minutes on one core.
defaults:
  - override /model: conformer_small_v2

train:
  max_epoch: 10
