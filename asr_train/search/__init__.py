"""Algorithms that find, sample and time transcripts, given scores. They know no model."""
