"""The index of a corpus: building, caching and reading it."""
