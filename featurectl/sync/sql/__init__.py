"""`from sql`: any database with a SQLAlchemy or an ADBC driver. Start at `origin.py`."""
