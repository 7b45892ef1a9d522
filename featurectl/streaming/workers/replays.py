"""Tells which of Debezium's changes have come before. A connector that restarts sends its last ones again.

A change that came again would otherwise replace a newer one, since versions take effect in the order of their arrival.
Each partition has its changes in the order of their commits, so it is enough to know how far each has got.

A connector that has lost its place takes another snapshot, which has no word of the rows that were deleted meanwhile.
Those cannot be deleted here, because a snapshot of only some rows has just the marks that one of the whole table has.
So it is reported as a loss.
"""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

from featurectl.formats.messages.debezium import SNAPSHOT, Change

NEVER = (0, 0)
_FIRST_ROW = ("first", "first_in_data_collection")
_INCREMENTAL = "incremental"
"""The mark of a snapshot that is taken beside the stream, which therefore misses nothing."""


@dataclass
class Progress:
    """How far one partition has got in the database's history. The gate commits it with its offset."""

    latest: int = 0
    """The latest time of a commit. A later change is new, even if the database has started its positions afresh."""
    position: tuple[int, int] = NEVER
    """The last change's `Commit.previous` and `Commit.position`."""
    digests: set[str] = field(default_factory=set)
    """The changes at that position. The rows of one COPY share theirs, as do the two halves of a change of key."""
    truncated: tuple[int, int] = NEVER
    """The `Commit.order` of the last TRUNCATE that came in this partition."""
    is_begun: bool = False
    snapshot: int | None = None
    """The `Commit.position` of the snapshot that the last change was a row of, if it was."""

    def has_had(self, change: Change) -> bool:
        """Returns whether the partition has had this change. That is known only for a database with positions."""
        commit = change.commit
        if not commit.position or commit.time > self.latest:
            return False
        if change.operation == SNAPSHOT:
            return commit.position < max(self.position)
        position = (commit.previous, commit.position)
        return position < self.position or (position == self.position and change.digest() in self.digests)

    def begins_later_snapshot(self, change: Change) -> bool:
        """Returns whether a new change is the partition's first of a snapshot, and something has come before that."""
        if not self.is_begun or change.operation != SNAPSHOT or change.snapshot_mark == _INCREMENTAL:
            return False
        return change.commit.position != self.snapshot or change.snapshot_mark in _FIRST_ROW

    def note(self, change: Change) -> None:
        """Moves on past a new change. A snapshot's rows have no place among the commits."""
        commit = change.commit
        self.is_begun = True
        self.snapshot = commit.position if change.operation == SNAPSHOT else None
        if not commit.position or change.operation == SNAPSHOT:
            return
        position = (commit.previous, commit.position)
        if position != self.position:
            self.digests = set()
        self.latest = max(self.latest, commit.time)
        self.position = position
        self.digests.add(change.digest())

    def dumped(self) -> str:
        return _FORMAT.dump_json(self, exclude_defaults=True).decode()

    @classmethod
    def parsed(cls, text: str) -> "Progress":
        return _FORMAT.validate_json(text) if text else cls()


_FORMAT = TypeAdapter(Progress)
