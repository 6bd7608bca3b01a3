"""Turning a model's scores into transcripts."""
