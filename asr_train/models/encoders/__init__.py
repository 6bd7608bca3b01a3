"""Encoders turn audio into a sequence of states, which heads then read."""
