"""Prepares data with a model's help: cuts long recordings by their transcripts, and finds wrong transcripts."""
