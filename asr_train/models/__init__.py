"""The model contract, encoders and heads, the families that combine them, and the model folder."""
