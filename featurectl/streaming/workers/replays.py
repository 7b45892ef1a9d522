"""Tells which of Debezium's changes have come before. A connector that restarts sends its last ones again.

A change that came again would otherwise replace a newer one, since versions take effect in the order of their arrival.
Each partition has its changes in the order of their commits, so it is enough to know how far each has got.
"""

from dataclasses import dataclass, field

from pydantic import TypeAdapter

from featurectl.formats.messages.debezium import SNAPSHOT, Change

NEVER = (0, 0)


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

    def has_had(self, change: Change) -> bool:
        """Returns whether the partition has had this change. That is known only for a database with positions."""
        commit = change.commit
        if not commit.position or commit.time > self.latest:
            return False
        if change.operation == SNAPSHOT:
            return commit.position < max(self.position)
        position = (commit.previous, commit.position)
        return position < self.position or (position == self.position and change.digest() in self.digests)

    def note(self, change: Change) -> None:
        """Moves on past a new change. A snapshot's rows have no place among the commits."""
        commit = change.commit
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
