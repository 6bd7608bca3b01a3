"""Assembles runs from their configs and sees them through. Signals and exit statuses are left to the caller."""
