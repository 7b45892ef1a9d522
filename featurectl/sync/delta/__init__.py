"""`from delta`: a Delta table, through the library deltalake. Start at `origin.py`."""
