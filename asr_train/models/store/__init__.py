"""The model folder: writing it, and opening a model from it."""
