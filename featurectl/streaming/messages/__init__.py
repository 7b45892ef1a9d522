"""The formats of what travels on each topic."""
