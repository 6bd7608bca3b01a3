# @package _global_
defaults:
  - an4_improve
  - override /objective: grpo

objective:
  temperature: 1.3
