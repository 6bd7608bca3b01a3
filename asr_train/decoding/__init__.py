"""The decoding methods, and transcribing batches and corpora with them."""
