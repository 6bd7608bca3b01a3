"""Heads turn an encoder's states into losses and transcripts."""
