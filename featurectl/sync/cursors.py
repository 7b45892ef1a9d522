"""A cursor as a log stores it: the origin's own, with a format version and the origin that it is a cursor of."""

import hashlib
import json
from typing import NamedTuple

from featurectl.compiler.plan import Source
from featurectl.platform.errors import newer_format
from featurectl.sync.origin import Cursor

FORMAT = 1


class Stored(NamedTuple):
    """What a log remembers of its origin."""

    cursor: Cursor | None = None
    skipped: tuple[str, ...] = ()
    """Hashes of the bad rows that have been set aside, and that the origin may give again."""
    end: int = 0
    """The log's end before the last batch that had events. It makes each such batch change the text."""


def load(source: Source, text: str) -> Stored:
    """Returns what `dump` wrote. It is empty if there is no text, or if the source has been pointed elsewhere since."""
    if not text:
        return Stored()
    stored = json.loads(text)
    if stored["format"] != FORMAT:
        raise newer_format(f"the cursor of `{source.name}`", stored["format"])
    if stored["origin"] != _origin(source):
        return Stored()
    return Stored(stored["cursor"], tuple(stored["skipped"]), stored["end"])


def dump(source: Source, stored: Stored) -> str:
    """Returns the text for the log. Equal cursors give equal texts."""
    fields = {"format": FORMAT, "origin": _origin(source), **stored._asdict()}
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def digest(value: object) -> str:
    """Returns a short hash, by which a cursor knows a value again without holding it."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def declaration(source: Source) -> str:
    """Returns a hash of the declared columns. A table is read again when it changes, for the columns that are new."""
    return digest([sorted((column.name, str(column.type)) for column in source.columns), source.roles, source.paths])


def _origin(source: Source) -> list[str]:
    origin = source.origin
    return [origin.kind, origin.address, origin.connection]
