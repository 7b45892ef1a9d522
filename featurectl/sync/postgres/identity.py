"""Checks a table's *replica identity*: the columns by which PostgreSQL says which row was updated or deleted.

This comes before a publication is made, because PostgreSQL refuses every UPDATE of a published table that has none.
"""

from collections.abc import Sequence
from typing import Any

from featurectl.platform.errors import InputError
from featurectl.sync.postgres.session import Connection

_UNIQUE_INDEXES = """
    SELECT indrelid AS oid, indisprimary AS is_primary, indisreplident AS is_chosen, indimmediate AS is_immediate,
        ARRAY(
            SELECT attname::text FROM pg_attribute
            WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]) ORDER BY attnum
        ) AS columns
    FROM pg_index
    WHERE indrelid = ANY (%s::oid[]) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
"""
# The values of `pg_class.relreplident`, but for "nothing".
_PRIMARY_KEY = "d"
_INDEX = "i"
_FULL = "f"


def check_identity(connection: Connection, root: Any, leaves: Sequence[Any], key: Sequence[Any]) -> bool:
    """Raises an InputError unless every change will carry the key. Returns whether an index keeps the key unique."""
    tables = {table.oid: table for table in (root, *leaves)}
    indexes: dict[int, list[Any]] = {oid: [] for oid in tables}
    for index in connection.execute(_UNIQUE_INDEXES, [list(tables)]):
        indexes[index.oid].append(index)
    names = {column.name for column in key}
    is_unique = any(index.is_immediate and set(index.columns) <= names for index in indexes[root.oid])
    for table in tables.values():
        if table.identity == _FULL:
            continue
        identity = _identity_of(table, indexes[table.oid])
        if not identity:
            raise _no_identity(table, indexes[table.oid], key)
        if not names <= set(identity) or (not is_unique and names != set(identity)):
            raise _another_identity(table, identity, key, is_unique)
    return is_unique


def _identity_of(table: Any, indexes: Sequence[Any]) -> list[str]:
    for index in indexes:
        is_used = {_PRIMARY_KEY: index.is_primary, _INDEX: index.is_chosen}.get(table.identity)
        if is_used and index.is_immediate:
            return list(index.columns)
    return []


def _no_identity(table: Any, indexes: Sequence[Any], key: Sequence[Any]) -> InputError:
    primary = next((index for index in indexes if index.is_primary), None)
    changes = []
    if primary is None:
        changes.append(f"ADD PRIMARY KEY ({', '.join(column.shown for column in key)})")
    if primary and not primary.is_immediate:  # PostgreSQL does not use a deferrable one.
        changes.append("REPLICA IDENTITY FULL")
    elif table.identity != _PRIMARY_KEY:
        changes.append("REPLICA IDENTITY DEFAULT")
    lacks = "no replica identity" if primary else "no primary key and no replica identity"
    statements = " ".join(f"ALTER TABLE {table.shown} {change};" for change in changes)
    message = f"{table.shown} has {lacks}, so a change would not say which row it is to"
    return InputError(message, f"as its owner, run `{statements}`")


def _another_identity(table: Any, identity: Sequence[str], key: Sequence[Any], is_unique: bool) -> InputError:
    declared = ", ".join(column.name for column in key)
    hint = "mark just those columns `@key`"
    if is_unique:
        hint += f", or as the table's owner run `ALTER TABLE {table.shown} REPLICA IDENTITY FULL;`"
    known_by = f"its primary key or replica identity is ({', '.join(identity)})"
    return InputError(f"the `@key` is ({declared}), but {table.shown} is not known by that: {known_by}", hint)
