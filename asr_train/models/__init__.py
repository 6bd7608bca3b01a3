"""The model contract, the model families and the model folder."""
