"""Decodes the messages of `pgoutput` that describe a table or change its rows, in version 1 of its protocol."""

import struct
from typing import Any, NamedTuple, TypeAlias

from featurectl.sync.postgres.table import Table
from featurectl.sync.postgres.values import REWRITTEN_TYPES

Row: TypeAlias = list[Any]
"""A text or None for each of `Table.columns`. In an update, a value may also be `UNCHANGED`."""
UNCHANGED = ...
"""Stands for a large value that an update has left alone, and that PostgreSQL therefore leaves out."""
INSERT, UPDATE, DELETE = b"IUD"
_NEW = ord("N")
_TEXT = ord("t")
_LEFT_OUT = ord("u")
_INT = struct.Struct("!I")


class Change(NamedTuple):
    """An insert, an update or a delete."""

    kind: int
    row: Row
    """The row as it is afterwards. That of a delete has only its key."""
    old_key: Row | None
    """The key that the row had before, if the change is to that."""
    size: int


class Relation(NamedTuple):
    """How the rows of one table or partition were laid out, when the changes that follow were made."""

    oid: int
    schema: str
    name: str
    columns: list[tuple[str, int, bool]]
    """The name and the type of each, and whether it is part of the replica identity."""


def relation_of(message: bytes) -> int:
    """Returns the OID of the table that a change is to."""
    oid: int = _INT.unpack_from(message, 1)[0]
    return oid


def truncated_by(message: bytes) -> set[int]:
    """Returns the OIDs of the tables that a TRUNCATE has emptied."""
    return {oid for (oid,) in _INT.iter_unpack(message[6:])}


def read_relation(message: bytes) -> Relation:
    """Returns what a message of the type Relation says."""
    schema, at = _string(message, 5)
    name, at = _string(message, at)
    at += 3  # The kind of replica identity, and the number of columns.
    columns = []
    while at < len(message):
        is_identity = bool(message[at] & 1)
        column, at = _string(message, at + 1)
        columns.append((column, _INT.unpack_from(message, at)[0], is_identity))
        at += 8
    return Relation(relation_of(message), schema, name, columns)


def places_in(table: Table, relation: Relation, known_width: int) -> list[int | None] | None:
    """Returns where each of the relation's columns goes in a Row, or None if its rows cannot be read as the table's.

    It may lack the columns past `known_width`, which had not been added yet. Those are null.
    """
    sent = {name: (type_, is_identity) for name, type_, is_identity in relation.columns}
    for place, column in enumerate(table.columns):
        is_key = place < table.key_size
        if column.name not in sent:
            if is_key or column.number <= known_width:
                return None
            continue
        type_, is_identity = sent[column.name]
        if is_key and not is_identity:
            return None
        if type_ != column.type and {type_, column.base_type} & REWRITTEN_TYPES:
            return None
    places = {name: place for place, name in enumerate(table.names)}
    return [places.get(name) for name in sent]


def read_change(message: bytes, table: Table, places: list[int | None]) -> Change:
    """Returns the change in a message of the type Insert, Update or Delete."""
    kind = message[0]
    width = len(table.columns)
    keys = table.key_size
    first, at = _row(message, 6, places, width)
    if kind == DELETE:
        return Change(kind, first[:keys] + [None] * (width - keys), None, len(message))
    if message[5] == _NEW:
        return Change(kind, first, None, len(message))
    new, _ = _row(message, at + 1, places, width)
    row = [old if value is UNCHANGED and old is not None else value for old, value in zip(first, new, strict=True)]
    return Change(kind, row, first[:keys] if first[:keys] != row[:keys] else None, len(message))


def _row(message: bytes, at: int, places: list[int | None], width: int) -> tuple[Row, int]:
    """Returns the row that starts there, and where it ends."""
    row: Row = [None] * width
    at += 2
    for place in places:
        form = message[at]
        at += 1
        if form == _TEXT:
            start = at + 4
            at = start + _INT.unpack_from(message, at)[0]
            if place is not None:
                row[place] = message[start:at].decode()
        elif form == _LEFT_OUT and place is not None:
            row[place] = UNCHANGED
    return row, at


def _string(message: bytes, at: int) -> tuple[str, int]:
    end = message.index(0, at)
    return message[at:end].decode(), end + 1
