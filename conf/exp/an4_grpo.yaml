# @package _global_
defaults:
  - an4_improve
  - override /objective: grpo

optim:
  lr: 7e-4
objective:
  group: 16
  temperature: 0.7
  kl_weight: 0.005
