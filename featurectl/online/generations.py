"""Generations: which build of a view's rows is being served, and how far into the log it has got.

Each view version has a *head* record that names its current generation. A lookup reads the head together with
the rows, so it sees one generation whole, and notices when the store has lost its data. A *roster* lists every
generation that may have rows in the store, so that those of a killed build are found and dropped.
"""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from featurectl.compiler.plan import View
from featurectl.errors import StoreError, newer_format
from featurectl.online import changes
from featurectl.online.store import MAIN, OnlineStore, Writes

FORMAT = 1


@dataclass(frozen=True)
class Generation:
    id: str
    mark: str
    """The log's mark at `position`."""
    position: int
    """It holds every event before this place in the log."""
    until: int | None
    """If set, it holds only events before this time."""


@dataclass(frozen=True)
class Head:
    key: bytes
    stored: bytes
    generation: Generation | None
    others: tuple["Head", ...] = ()
    """In each further store."""


@dataclass(frozen=True)
class Advance:
    """Moves one head to `generation`, along with the rows that bring it there."""

    head: Head
    generation: Generation
    rows: Writes


class Generations:
    def __init__(self, store: OnlineStore, namespace: str) -> None:
        self.store = store
        self.each: Mapping[str, Generations] = {MAIN: self}
        """By the name of its store."""
        self._prefix = f"fc:{namespace}:"
        self.roster_key = f"{self._prefix}roster".encode()

    def head_key(self, view: View) -> bytes:
        return f"{self._prefix}head:{view.name}:{view.version}".encode()

    def row_prefix(self, generation_id: str) -> bytes:
        return f"{self._prefix}{generation_id}:".encode()

    def progress_key(self, generation_id: str, partition: int) -> bytes:
        return f"{self._prefix}{generation_id}@{partition}".encode()

    def lanes_key(self, generation_id: str) -> bytes:
        """Of the record that opens its change feed, and lists the partitions that have a lane in it."""
        return f"{self._prefix}{generation_id}@lanes".encode()

    def heads(self, views: Sequence[View]) -> list[Head]:
        keys = [self.head_key(view) for view in views]
        return [Head(key, found, parse_head(found)) for key, found in zip(keys, self.store.records(keys), strict=True)]

    def serving(self, views: Sequence[View]) -> set[str]:
        """The generations that any store serves."""
        return {head.generation.id for one in self.each.values() for head in one.heads(views) if head.generation}

    def write(self, rows: Writes) -> None:
        self.store.write(rows)

    def begin(self, view: View) -> str:
        """Enrols a new generation, before any of its rows is written."""
        generation_id = secrets.token_hex(5)
        self.enrol(view, generation_id)
        return generation_id

    def enrol(self, view: View, generation_id: str) -> None:
        while True:
            stored, roster = self._read_roster()
            if not stored:  # Whatever is left of the lost generations is to be dropped.
                roster = dict.fromkeys(parse_roster(self.store.remnant(self.roster_key)), "")
            roster[generation_id] = self.head_key(view).decode()
            if self.store.swap({self.roster_key: stored}, [self._roster_write(roster)]):
                return

    def enrolled(self) -> set[str]:
        return {generation_id for generation_id, head in self._read_roster()[1].items() if head}

    def advance(self, advances: Sequence[Advance]) -> bool:
        """All at once, or not at all if another writer has moved a head or retired one of the generations."""
        stored, roster = self._read_roster()
        if not all(roster.get(advance.generation.id) for advance in advances):
            return False
        heads = Writes([a.head.key for a in advances], [record(asdict(a.generation)) for a in advances])
        expected = {self.roster_key: stored} | {advance.head.key: advance.head.stored for advance in advances}
        writes = [*(advance.rows for advance in advances), heads]
        in_place = [advance for advance in advances if advance.rows.keys]
        feeds = [
            (self.lanes_key(a.generation.id), self.progress_key(a.generation.id, changes.LOG_LANE)) for a in in_place
        ]
        keys = list(chain.from_iterable(feeds))
        found = dict(zip(keys, self.store.records(keys), strict=True))
        for advance, (lanes, lane) in zip(in_place, feeds, strict=True):
            if found[lanes]:
                prefix, cursor = self.row_prefix(advance.generation.id), fields_of(found[lane]).get("cursor", "")
                cursor, entry = changes.next_entry(lane, cursor, prefix, advance.rows.keys)
                writes += [entry, Writes([lane], [record({"cursor": cursor})])]
        if self.store.swap(expected | found, writes):
            return True
        # A replica that has just opened a feed is no rival.
        return self.store.records(keys) != list(found.values()) and self.advance(advances)

    def collect(self, views: Collection[View]) -> int:
        """Drops every generation but the current ones of `views`. Returns how many."""
        stored, roster = self._read_roster()
        heads = self.heads(list(views))
        dead = roster.keys() - {head.generation.id for head in heads if head.generation}
        if not dead:
            return 0
        # Retired first, so that from here on no writer can make one of them current.
        retired = roster | dict.fromkeys(dead, "")
        gone = list({roster[name].encode() for name in dead if roster[name]} - {head.key for head in heads})
        expected = {self.roster_key: stored} | {head.key: head.stored for head in heads}
        expected |= zip(gone, self.store.records(gone), strict=True)
        # The kept heads are written too: on a cluster, a killed writer may have left copies that name a dead one.
        kept = Writes([head.key for head in heads], [head.stored for head in heads])
        if not self.store.swap(expected, [self._roster_write(retired), kept, Writes(gone, [b""] * len(gone))]):
            return 0
        for name in dead:
            self.store.drop(f"{self._prefix}{name}".encode())
        stored, roster = self._read_roster()
        self.store.swap(
            {self.roster_key: stored}, [self._roster_write({k: v for k, v in roster.items() if k not in dead})]
        )
        return len(dead)

    def _read_roster(self) -> tuple[bytes, dict[str, str]]:
        [stored] = self.store.records([self.roster_key])
        return stored, parse_roster(stored)

    def _roster_write(self, roster: dict[str, str]) -> Writes:
        return Writes([self.roster_key], [record({"generations": roster})])


def parse_roster(stored: bytes) -> dict[str, str]:
    """Each generation's head key, or an empty string once it is retired."""
    return dict(fields_of(stored).get("generations", {}))


def parse_head(stored: bytes) -> Generation | None:
    try:
        return Generation(**fields_of(stored))
    except TypeError:
        return None


def lost(view: str, store: OnlineStore) -> StoreError:
    return StoreError(
        f"the online store {store.name} does not have the rows of view `{view}`: it is new, or has lost its data",
        "run `featurectl materialize` to build them from the log",
    )


def record(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **fields}).encode()


def fields_of(stored: bytes) -> dict[str, Any]:
    """Empty for a record that is missing or damaged: either way, the rows are built again."""
    try:
        fields: dict[str, Any] = json.loads(stored)
        version = fields.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
    if version != FORMAT:
        raise newer_format("a record in the online store", version)
    return fields
