"""The change feed: which rows each write to a generation has changed, for replicas to read again.

A generation has a feed from when the first replica opens it, by writing one record. So views that nobody collocates
cost their writers nothing. Every swap of the generation's rows expects that record.

The feed has a *ring* for each partition of the stream, and one that `materialize` and `push` share. A ring has its last
128 entries, each of which lists the keys of one batch of rows, and a record with the *cursor* of the newest. Both
change in the swap that changes the rows. In Redis an entry expires after 10 minutes.

Each entry names the cursor before it, so a reader notices one that is overwritten or expired, and a store that has
gone back in time. It then reads every row again, as it does after a batch with too many keys to list.
"""

import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from featurectl.compiler.times import MINUTE
from featurectl.online.stores.base import Writes
from featurectl.platform.settings import STATE_FOLDER

LOG_RING = -1
"""The ring of `materialize` and `push`. The others have the numbers of their partitions."""
RING_SIZE = 128
_FORMAT = b"1"
_ENTRY_LIFE = 10 * MINUTE
_MOST_KEY_BYTES = 2 << 20
# Neither of these is ever a byte of UTF-8.
_BEFORE_KEY = b"\xff"
_TOO_MANY = b"\xfe"


class Bell:
    """A file's time, by which a push or a build is visible on return to every replica that shares the folder.

    A replica that has not looked at its feed since the bell last rang is not read.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / STATE_FOLDER / "locks" / "online.written"

    def ring(self) -> None:
        """Says that rows have been written."""
        with suppress(OSError):  # The rows are written, and replicas will have them within their bound.
            self._path.touch()
            now = time.time_ns()
            os.utime(self._path, ns=(now, now))  # The system's own stamps are milliseconds apart.

    def last(self) -> int:
        """Returns when it last rang, in nanoseconds, or 0 if it never has."""
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return 0


def number_of(cursor: str) -> int:
    """Returns how many entries a ring has had up to this cursor. A ring with no entry has an empty cursor."""
    number, _, _ = cursor.partition("-")
    return int(number or 0)


def entry_key(ring_key: bytes, number: int) -> bytes:
    return b"%s#%d" % (ring_key, number % RING_SIZE)


def next_entry(ring_key: bytes, cursor: str, prefix: bytes, keys: Sequence[bytes]) -> tuple[str, Writes]:
    """Returns the cursor that follows, and the entry that says that these rows, all under `prefix`, have changed."""
    number = number_of(cursor) + 1
    following = f"{number}-{secrets.token_hex(4)}"
    listed = _BEFORE_KEY.join([b"", *keys]).replace(_BEFORE_KEY + prefix, _BEFORE_KEY)
    if len(listed) > _MOST_KEY_BYTES:
        listed = _TOO_MANY
    entry = b" ".join([_FORMAT, cursor.encode(), following.encode(), listed])
    return following, Writes([entry_key(ring_key, number)], [entry], _ENTRY_LIFE)


def cleared(ring_key: bytes, cursor: str) -> tuple[str, Writes]:
    """Returns the cursor that follows, and the writes that delete a ring's entries. Readers then find a gap."""
    following = f"{number_of(cursor) + 1}-{secrets.token_hex(4)}"
    return following, Writes.deleting([entry_key(ring_key, number) for number in range(RING_SIZE)])


def changed_keys(entries: Sequence[bytes], start: str, end: str) -> list[bytes] | None:
    """Returns the keys that these entries list, without their prefix.

    It returns None unless the entries lead from the cursor `start` to `end`, and each lists all of its rows.
    """
    cursor = start.encode()
    keys = []
    for entry in entries:
        try:
            version, previous, following, listed = entry.split(b" ", 3)
        except ValueError:  # It has expired, or is damaged.
            return None
        if version != _FORMAT or previous != cursor or listed == _TOO_MANY:
            return None
        cursor = following
        keys += listed.split(_BEFORE_KEY)[1:]
    return keys if cursor == end.encode() else None
