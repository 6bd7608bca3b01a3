"""A Conformer encoder with CTC and an optional attention decoder."""
