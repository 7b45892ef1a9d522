"""How an entity's key is spelled in the online store."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from featurectl.compiler.types import STRING, Type
from featurectl.kernels.columns import arrow_type

Key = str | int | None
"""A single key is its value. A composite one is a string of its parts. None is a key with a null in it."""
KeyColumn: TypeAlias = list[Key] | pa.Array
"""Of a request, left as it came: the store is asked with Python's values, and a replica with Arrow's."""


def key_values(column: KeyColumn) -> list[Key]:
    """Times and bools become ints."""
    if isinstance(column, list):
        return column
    values: list[Key] = spelled(column, column.type == pa.string()).to_pylist()
    return values


def spelled(keys: KeyColumn | Sequence[Key], has_text: bool) -> pa.Array:
    """As `key_values`, but in Arrow."""
    type_ = pa.string() if has_text else pa.int64()
    if isinstance(keys, pa.Array):
        return keys if keys.type == type_ else keys.cast(type_)
    return pa.array(keys, type_)


def combine(columns: Sequence[list[Key]]) -> list[Key]:
    """Each part of a composite key follows its length, so that no value can forge a boundary."""
    if len(columns) == 1:
        return columns[0]
    return [
        None if None in parts else "".join([f"{len(text := str(part))}:{text}" for part in parts])
        for parts in zip(*columns, strict=True)
    ]


def split(keys: list[Key], types: Sequence[Type]) -> list[list[Key]]:
    """The reverse of `combine`."""
    if len(types) == 1:
        return [keys]
    columns: list[list[Key]] = [[] for _ in types]
    for key in keys:
        rest = key
        for column, type_ in zip(columns, types, strict=True):
            if isinstance(rest, str):
                length, _, rest = rest.partition(":")
                part, rest = rest[: int(length)], rest[int(length) :]
                column.append(part if type_ == STRING else int(part))
            else:
                column.append(None)
    return columns


def is_text(types: Sequence[Type]) -> bool:
    return len(types) > 1 or types[0] == STRING


def stored_keys(stored: Sequence[bytes], types: Sequence[Type]) -> list[Key]:
    """The reverse of `row_keys`, once the prefix is gone."""
    return list(map(bytes.decode, stored)) if is_text(types) else list(map(int, stored))


def row_keys(prefix: bytes, keys: Sequence[Any]) -> list[bytes]:
    if keys and isinstance(keys[0], int):
        return list(map((prefix + b"%d").__mod__, keys))
    return list(map(prefix.__add__, map(str.encode, keys)))


def key_array(values: KeyColumn, type_: Type) -> pa.Array:
    """The reverse of `key_values`."""
    return spelled(values, type_ == STRING).cast(arrow_type(type_))
