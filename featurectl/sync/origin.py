"""The interface of an origin that `sync` reads: what is new in it since a cursor."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import pyarrow as pa

from featurectl.compiler.plan import Plan, Source
from featurectl.formats.frames import Frame
from featurectl.platform.errors import InputError
from featurectl.platform.workspace import Workspace

if TYPE_CHECKING:
    from featurectl.eventlog.catalog import Logs
    from featurectl.eventlog.duck import Duck
    from featurectl.eventlog.ingests import Ingested
    from featurectl.eventlog.log import Log

Cursor: TypeAlias = Mapping[str, Any]
"""How far an origin has been read, as JSON. It must also say which database and table that was, so that an origin
which finds another behind the same address reads it from the start."""


@dataclass(frozen=True)
class Rows:
    """Some of an origin's rows, not yet converted, and few enough to keep in memory."""

    frame: Frame
    """Their columns, under the declared names. The parent of a column with a `@path` is under its own name."""
    committed: pa.Array | None = None
    """When each change was committed, as UTC timestamps. A batch of `changes` must give this."""
    deleted: pa.Array | None = None
    """Which of the changes are deletes. A delete needs only its key."""
    rekeyed: pa.Array | None = None
    """Which of the changes give a row a new key. They take effect at their commit, as the old key's delete does."""
    is_superseded: Callable[[int], bool] | None = None
    """Says, of a bad row by its index, whether the origin has replaced it since. It is then left out, and the origin
    must warn of that."""


@dataclass
class Batch:
    """What goes into the log in one commit. Its rows are read first, so reading them may change the other fields."""

    kind: Literal["new", "overlapping", "changes", "snapshot"]
    """What the rows are:

    - `new`: events that the log cannot have yet.
    - `overlapping`: events of which the log may have some. Those are dropped, one for each that it has.
    - `changes`: versions, in the order in which they were committed.
    - `snapshot`: the whole table as it was `at` a time. With no rows, every row has been deleted.
    """
    rows: Iterable[Rows]
    """They are read once, to the end, and wait on disk. So a batch may be far larger than memory."""
    cursor: Cursor
    """The cursor after these rows."""
    at: int | None = None
    """The time of a snapshot, in microseconds."""
    is_last: bool = True
    """Whether it has all that the origin had when this round began. If not, `read` is called again."""
    warnings: list[str] = field(default_factory=list)
    remedy: str = "correct it in the table, and sync again"
    """What to do about a bad row, short of setting it aside."""
    is_read_again: bool = False
    """Whether a snapshot will follow, which must not report the same bad rows again."""


class Load(ABC):
    """A batch of whole files. It goes in as an ingest does, so that `loads` lists it and `revert` takes it back."""

    cursor: Cursor
    is_last: bool

    @abstractmethod
    def ingest(self, logs: "Logs", plan: Plan, skip_bad_rows: bool, cursor: Callable[["Log"], str]) -> "Ingested":
        """Commits the files, with the text that `cursor` returns when it is called inside that commit."""


@dataclass
class Lag:
    """How far a log is behind its origin. What an origin cannot tell cheaply is None."""

    behind: int | None = None
    unit: str = ""
    """What `behind` counts, in the singular, such as `row` or `byte`."""
    seconds: float | None = None
    held_bytes: int | None = None
    """How much the origin keeps on its disk until it has been read."""
    note: str = ""
    """One more line for `status` to show."""
    problems: list[str] = field(default_factory=list)
    """What a person must see to, each with its remedy."""


class SyncedOrigin(ABC):
    """One source's origin. It connects when it is first used, and one thread uses it.

    A round calls `read`, commits the batch with its cursor if the log still has the old one, and calls `acknowledge`,
    until a batch is the last. Under `--follow`, `wait` comes between the rounds. If anything fails, or another process
    moves the cursor, the object is closed and a new one is made. So a `read` goes on from the object's last batch.

    Its errors are FeaturectlErrors, whose secrets the caller hides. A StoreError is one that may pass by itself.
    """

    def __init__(self, workspace: Workspace, source: Source, namespace: str) -> None:
        self.workspace = workspace
        self.source = source
        self.namespace = namespace
        """Tells this project from any other that reads the same origin."""
        self.is_from_start = False
        """Whether the cursor of this `read` is None because the user has asked for `--from-start`."""

    @abstractmethod
    def read(self, duck: "Duck", log: "Log", cursor: Cursor | None) -> Batch | Load | None:
        """Returns the next batch after the cursor, or None if there is nothing to commit, which ends the round.

        The cursor is None if this origin is to be read from the start. The log may have its events even then.
        Raises ConflictError while another process has the origin to itself. It is then called again after a pause, with
        the cursor that the log has by then, and should return None once that other process has got far enough.
        """

    def acknowledge(self, cursor: Cursor) -> None:  # noqa: B027
        """Takes note that the log has this cursor for good. A process may be killed before it says so."""

    def wait(self, seconds: float) -> bool:
        """Waits for a change for at most that long, and returns whether there may be one."""
        time.sleep(seconds)
        return True

    @abstractmethod
    def lag(self, cursor: Cursor | None) -> Lag:
        """Returns how far the cursor is behind. It is quick, changes nothing, and works beside a running sync."""

    def release(self) -> None:  # noqa: B027
        """Removes what was kept in the origin for this declaration, which is no longer applied. It may be repeated."""

    def close(self) -> None:  # noqa: B027
        """Closes the connections. It never fails."""

    def address(self) -> str:
        """Returns the source's entry in the setting `connections`."""
        name = self.source.origin.connection
        address = self.workspace.settings.connections.get(name)
        if not address:
            hint = f'under [connections] in featurectl.toml, write {name} = "postgresql://USER:PASSWORD@HOST/DATABASE"'
            raise InputError(f"the setting `connections` has no `{name}`", hint)
        return address
