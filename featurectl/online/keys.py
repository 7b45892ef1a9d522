"""How an entity's key is spelled in the online store."""

from collections.abc import Sequence

import pyarrow as pa

KeyValue = str | int | None


def key_values(column: pa.Array) -> list[KeyValue]:
    """Times and bools become ints."""
    values: list[KeyValue] = (column if column.type == pa.string() else column.cast(pa.int64())).to_pylist()
    return values


def row_keys(prefix: bytes, keys: Sequence[tuple[KeyValue, ...]]) -> list[bytes]:
    """A single key is its text. In a composite one each part follows its length, so no value can forge a boundary."""
    if keys and len(keys[0]) == 1:
        return [prefix + str(key[0]).encode() for key in keys]
    return [prefix + b"".join([b"%d:%b" % (len(text := str(part).encode()), text) for part in key]) for key in keys]
