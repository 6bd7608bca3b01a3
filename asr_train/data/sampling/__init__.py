"""Which clips each step and each rank gets."""
