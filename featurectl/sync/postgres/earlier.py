"""Remembers each row as a batch's changes have left it so far, for a later change that does not say all of it."""

import json
import sqlite3
from pathlib import Path
from typing import TypeAlias

from featurectl.sync.postgres.pgoutput import Row

Key: TypeAlias = tuple[str | None, ...]


class EarlierRows:
    """Rows by their keys. They are in memory until `spill` moves them to a file, as a batch may be of any size."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "earlier-rows.db"
        self._rows: dict[Key, Row] = {}
        self._file: sqlite3.Connection | None = None

    def get(self, key: Key) -> Row | None:
        """Returns the row, which is empty if it has been deleted, or None if the batch has not changed it."""
        if key in self._rows or self._file is None:
            return self._rows.get(key)
        found = self._file.execute("SELECT row FROM rows WHERE key = ?", [json.dumps(key)]).fetchone()
        return json.loads(found[0]) if found else None

    def put(self, key: Key, row: Row) -> None:
        self._rows[key] = row

    def spill(self) -> None:
        if not self._rows:
            return
        if self._file is None:
            self._file = sqlite3.connect(self._path, check_same_thread=False)
            self._file.executescript("""
                PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE rows (key TEXT PRIMARY KEY, row TEXT)
            """)
        encoded = ((json.dumps(key), json.dumps(row)) for key, row in self._rows.items())
        self._file.executemany("REPLACE INTO rows VALUES (?, ?)", encoded)
        self._rows = {}

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._path.unlink(missing_ok=True)
