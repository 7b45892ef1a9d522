"""Which copy of a project a slot belongs to, and which of its processes is reading it."""

import hashlib
import socket
from pathlib import Path

from psycopg import Notify, sql

from featurectl.platform.settings import sqlite_path
from featurectl.platform.workspace import Workspace
from featurectl.sync.postgres.place import Place
from featurectl.sync.postgres.session import Connection, one_value


def home_of(workspace: Workspace) -> str:
    """Returns what tells a project from a copy of its folder, which has logs of its own and so needs its own slots.

    That is the path of its catalog. All who share a catalog on a server share its logs, and then it is empty.
    """
    catalog = sqlite_path(workspace.settings.catalog_url, workspace.root)
    return str(catalog.resolve()) if catalog else ""


def has_moved(place: Place) -> bool:
    """Returns whether the project that made this place's slot has left its home, as opposed to having been copied."""
    return place.host == socket.gethostname() and bool(place.home) and not Path(place.home).exists()


class Turn:
    """The right to read, make or replace a slot. It is a lock in the database, which lasts as the connection does."""

    def __init__(self, connection: Connection, slot: str) -> None:
        self._connection = connection
        self._slot = slot
        self._is_asked = False
        self.is_ours = False

    def take(self) -> bool:
        """Takes the turn unless another process has it, and returns whether it is ours."""
        if not self.is_ours:
            number = int.from_bytes(hashlib.sha256(self._slot.encode()).digest()[:8], signed=True)
            self.is_ours = one_value(self._connection, "SELECT pg_try_advisory_lock(%s::bigint)", [number])
            if self.is_ours:
                self._connection.add_notify_handler(self._note)
                self._connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(self._slot)))
        return self.is_ours

    def ask_to_catch_up(self) -> None:
        """Asks the process that has the turn to commit how far it has got, which it otherwise puts off when idle."""
        self._connection.execute("SELECT pg_notify(%s, '')", [self._slot])

    def is_asked_to_catch_up(self) -> bool:
        """Returns whether another process has asked since the last call. A request comes in with any query's result."""
        is_asked = self._is_asked
        self._is_asked = False
        return is_asked

    def _note(self, _: Notify) -> None:
        self._is_asked = True
