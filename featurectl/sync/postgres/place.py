"""The cursor of a table in PostgreSQL."""

from dataclasses import asdict, dataclass
from typing import Any

from featurectl.sync.origin import Cursor


@dataclass(frozen=True)
class Place:
    """How far a log has followed a table, and what it followed it through."""

    database: str
    """The `server.identity_of` the database."""
    slot: str
    host: str
    home: str
    """With `host`, where the copy of the project was that made the slot."""
    publication: str
    table: int
    width: int
    """With `table`, the `Table.oid` and the `Table.width` at the last snapshot."""
    shape: str
    """The table's shape at the last snapshot. It is empty if another snapshot is needed, whatever the shape."""
    lsn: int
    """The log has every transaction whose commit starts before this LSN, and no other."""
    time: int
    """A time on the server's clock up to which the log has every change, in microseconds."""
    last_commit: str = ""
    """The `Transaction.mark` of the last one in the log. A server that has been restored may not have it."""

    @classmethod
    def of(cls, cursor: Cursor | None) -> "Place | None":
        return cls(**cursor) if cursor else None

    def as_cursor(self) -> dict[str, Any]:
        return asdict(self)
