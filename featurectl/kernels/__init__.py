"""Aggregates and expressions on Arrow and NumPy. Nothing here does I/O."""
