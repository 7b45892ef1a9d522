"""Packed rows, the stores that hold them, and the lookup."""
