# @package _global_
defaults:
  - an4_student
  - override /objective: distill

objective:
  weight: 0.85 # about the teacher's share of the rows
  min_confidence: 0.7
