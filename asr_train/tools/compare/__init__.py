"""Scores any models on any sets, against the first. Only the processes that decode import torch."""

from asr_train.tools.compare.comparing import Comparison, Questions, compare

__all__ = ["Comparison", "Questions", "compare"]
