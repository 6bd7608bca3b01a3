# @package _global_
defaults:
  - an4_improve
  - override /objective: dpo

objective:
  beta: 0.3
  supervised_weight: 0.5
