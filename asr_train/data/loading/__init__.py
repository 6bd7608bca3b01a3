"""Turns rows into batches of audio."""
