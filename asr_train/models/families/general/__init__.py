"""Any speech recogniser from transformers, through its public forward passes: one adapter for each kind."""
