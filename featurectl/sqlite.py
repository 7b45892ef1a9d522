"""SQLite connections that are safe to share among threads and forked processes."""

import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

BUSY_SECONDS = 60


class Connections:
    """One connection to a file for each thread, opened on first use, in autocommit mode."""

    def __init__(self, path: Path, prepare: Callable[[sqlite3.Connection], None] | None = None) -> None:
        self._path = path
        self._prepare = prepare
        self._local = threading.local()

    def get(self) -> sqlite3.Connection:
        if getattr(self._local, "pid", None) != os.getpid():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, factory=_Connection)
            if self._prepare:
                self._prepare(connection)
            self._local.connection, self._local.pid = connection, os.getpid()
        current: sqlite3.Connection = self._local.connection
        return current

    def close(self) -> None:
        self._local = threading.local()


class _Connection(sqlite3.Connection):
    """Closes with its thread, without the ResourceWarning of a plain connection."""

    def __del__(self) -> None:
        try:
            self.close()
        except sqlite3.ProgrammingError:
            return
