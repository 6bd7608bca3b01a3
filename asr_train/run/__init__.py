"""Builds runs from their configs and trains them. Signals and exit statuses are left to the caller."""
