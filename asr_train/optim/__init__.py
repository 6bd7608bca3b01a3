"""Optimizers and the learning rate's schedule. An optimizer names its own state, and knows no engine."""
