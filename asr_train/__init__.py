"""A speech recognition trainer whose runs depend only on config, data and seed."""
