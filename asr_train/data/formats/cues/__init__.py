"""Reads the files that hold a recording's transcript. Each format is a function from a path to cues."""
