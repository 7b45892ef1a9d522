"""Gathers a slot's messages into whole transactions, with their changes to one table."""

import pickle
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from psycopg.errors import UndefinedObject

from featurectl.sync.postgres import pgoutput
from featurectl.sync.postgres.pgoutput import DELETE, INSERT, UNCHANGED, UPDATE, Change
from featurectl.sync.postgres.place import Place
from featurectl.sync.postgres.stream import EPOCH, Stream
from featurectl.sync.postgres.table import Table
from featurectl.sync.postgres.values import CHUNK_BYTES

_MOST_IN_MEMORY = 5_000
_BEGIN, _COMMIT, _RELATION, _TRUNCATE = b"BCRT"
_BEGIN_FIELDS = struct.Struct("!xQq")
_COMMIT_FIELDS = struct.Struct("!xxQQ")


class Transaction:
    """The changes of one transaction. Those of a large one wait in a file, which has no name and so is never left."""

    def __init__(self, start: int, committed: int, folder: Path) -> None:
        self.start = start
        """The LSN at which the record of its commit starts."""
        self.end = start
        self.committed = committed
        self.count = 0
        self.size = 0
        self.truncates = False
        """Whether it empties the table before it makes its changes."""
        self.leaves_values_out = False
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._filed_size = 0
        self._changes: list[Change] = []

    @property
    def mark(self) -> str:
        """What tells it from a transaction at the same LSN, on a server that has been restored and has gone on."""
        return f"{self.start} {self.committed}"

    def add(self, change: Change) -> None:
        self._changes.append(change)
        self.count += 1
        self.size += change.size
        self.leaves_values_out |= UNCHANGED in change.row
        if len(self._changes) >= _MOST_IN_MEMORY or self.size - self._filed_size >= CHUNK_BYTES:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - `discard` closes it
            pickle.dump(list(map(tuple, self._changes)), self._file)  # Plain tuples are several times as quick.
            self._filed_size = self.size
            self._changes = []

    def drain(self) -> Iterator[Change]:
        """Yields the changes in their order, once."""
        if self._file:
            end = self._file.tell()
            self._file.seek(0)
            while self._file.tell() < end:
                yield from map(Change._make, pickle.load(self._file))
        yield from self._changes
        self.discard()

    def discard(self) -> None:
        """Forgets the changes so far."""
        if self._file:
            self._file.close()
        self._file = None
        self._changes = []


class Transactions:
    """The transactions that have changed a table, in the order of their commits. It owns its stream."""

    def __init__(self, stream: Stream, table: Table, place: Place, folder: Path) -> None:
        self._stream = stream
        self.table = table
        self._place = place
        self._folder = folder
        self._places: dict[int, list[int | None] | None] = {}
        """For the table and each partition that the stream has described, the result of `pgoutput.places_in`."""
        self._open: Transaction | None = None
        self._next: Transaction | None = None
        self.reached = 0
        """Every transaction whose commit starts before this LSN has been taken."""
        self.is_blocked = False
        """Whether the next transaction cannot be read, so that only a snapshot can get past it."""

    def pass_logged(self, confirmed: int) -> None:
        """Passes the transactions that the log has, if it was killed before the slot had been told of them.

        If they are not the ones that it has, the server has been restored, and the stream is then blocked.
        """
        place = self._place
        self.reached = confirmed
        last_commit = ""
        while self.peek(place.lsn, is_patient=True):
            transaction = self.take()
            transaction.discard()
            last_commit = transaction.mark
        is_expected = bool(place.last_commit) and int(place.last_commit.split()[0]) >= confirmed
        self.is_blocked |= last_commit != (place.last_commit if is_expected else "")
        self.reached = place.lsn
        if not self.is_blocked:
            self.confirm(place.lsn)

    def peek(self, goal: int, is_patient: bool) -> Transaction | None:
        """Returns the next transaction if its commit starts before the goal, and otherwise None.

        Unless it `is_patient`, it waits only for the rest of a transaction that has begun to arrive.
        """
        if self.reached >= goal:
            return None
        while not self._next and not self.is_blocked and self._sent() < goal:
            must_wait = is_patient or self._open is not None
            if not self._receive(1 if must_wait else 0) and not must_wait:
                break
        if self.is_blocked:
            return None
        if self._next and self._next.start < goal:
            return self._next
        self.reached = max(self.reached, min(self._sent(), goal))
        return None

    def take(self) -> Transaction:
        """Returns the transaction that `peek` has just returned, and moves past it."""
        transaction = self._next
        assert transaction
        self._next = None
        self.reached = transaction.end
        return transaction

    def wait(self, seconds: float) -> None:
        """Waits for a transaction, for at most that long."""
        deadline = time.monotonic() + seconds
        while not self._next and not self.is_blocked and (left := deadline - time.monotonic()) > 0:
            self._receive(left)

    def confirm(self, lsn: int) -> None:
        self._stream.confirm(lsn)

    def close(self) -> None:
        self._stream.close()
        for transaction in filter(None, (self._open, self._next)):
            transaction.discard()

    def _sent(self) -> int:
        """Returns an LSN such that no transaction but those that have been taken has its commit start before it."""
        coming = self._next or self._open
        return coming.start if coming else self._stream.sent

    def _receive(self, seconds: float) -> bool:
        """Takes in one message, if one comes in time, and returns whether it did."""
        try:
            message = self._stream.receive(seconds)
        except UndefinedObject:  # The publication did not exist when the next change was made.
            self.is_blocked = True
            return False
        if message is None:
            return False
        kind = message[0]
        if kind == _BEGIN:
            start, committed = _BEGIN_FIELDS.unpack_from(message)
            self._open = Transaction(start, committed + EPOCH, self._folder)
        elif self._open:
            self._add(self._open, kind, message)
        return True

    def _add(self, transaction: Transaction, kind: int, message: bytes) -> None:
        if kind in (INSERT, UPDATE, DELETE):
            self._add_change(transaction, message)
        elif kind == _RELATION:
            self._describe(pgoutput.read_relation(message))
        elif kind == _TRUNCATE and self._empties_table(pgoutput.truncated_by(message)):
            transaction.discard()  # Nobody has ever seen what it did before.
            transaction.truncates = True
        elif kind == _COMMIT:
            _, transaction.end = _COMMIT_FIELDS.unpack_from(message)
            self._stream.sent = max(self._stream.sent, transaction.end)
            self._open = None
            self._next = transaction if transaction.count or transaction.truncates else None

    def _add_change(self, transaction: Transaction, message: bytes) -> None:
        oid = pgoutput.relation_of(message)
        if oid not in self._places:
            return
        places = self._places[oid]
        if places is None:
            self.is_blocked = True
        else:
            transaction.add(pgoutput.read_change(message, self.table, places))

    def _describe(self, relation: pgoutput.Relation) -> None:
        table = self.table
        if table.oid == self._place.table:
            is_ours = relation.oid in table.family
        else:  # Another table has taken its name. The snapshot will have that one's rows.
            is_ours = (relation.oid, relation.schema, relation.name) == (self._place.table, table.schema, table.name)
        if is_ours:
            self._places[relation.oid] = pgoutput.places_in(table, relation, self._place.width)
        else:
            self._places.pop(relation.oid, None)

    def _empties_table(self, truncated: set[int]) -> bool:
        """Returns whether these are the whole table. If they are some partitions, its new shape brings a snapshot."""
        ours = truncated & self._places.keys()
        return self._place.table in ours or (bool(ours) and self.table.leaves <= ours)
