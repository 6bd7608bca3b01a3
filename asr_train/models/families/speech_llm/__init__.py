"""A speech encoder, a projector that shortens its output, and a causal language model."""
