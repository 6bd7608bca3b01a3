"""Distillation: learning from a frozen teacher."""
