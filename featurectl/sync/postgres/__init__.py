"""Follows a table of PostgreSQL: a snapshot, and then logical replication with the built-in `pgoutput`.

Start at `origin.py`. It asks `table.py`, `shape.py`, `publications.py` and `slots.py` what the database has. A snapshot
comes from `snapshot.py`. A change goes through `stream.py`, `pgoutput.py`, `transactions.py`, `batches.py` and
`changes.py`.
"""
