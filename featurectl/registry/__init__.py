"""Numbered, immutable plan versions in SQL, and their entries in Feast's registry."""
