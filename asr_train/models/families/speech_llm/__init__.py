"""A speech encoder before a language model."""
