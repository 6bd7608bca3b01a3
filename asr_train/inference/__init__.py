"""Transcribing audio, corpora and streams."""
