"""The origins that `sync` reads for the user.

- `origin.py` has their interface, and `origins.py` their table. Each kind has a folder.
- `rounds.py` brings one source's log up to its origin, a batch at a time, and is the place to start.
- `batches.py` commits a batch with its cursor, which `cursors.py` stores. `unlogged.py` drops the rows that an origin
  gives again, and `bad_rows.py` refuses the bad ones or sets them aside.
- `columns.py` finds the declared columns in a table, `places.py` finds a folder on a disk or in a bucket, and
  `options.py` reads the setting `sync_options`.
"""
