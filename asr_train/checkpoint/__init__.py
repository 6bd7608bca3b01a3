"""Writing, keeping, averaging and reading checkpoints."""
