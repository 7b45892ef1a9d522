"""Reads the messages of a user's topic into columns, ready to be validated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.compiler.types import TIMESTAMP
from featurectl.errors import InputError
from featurectl.kernels.columns import arrow_type, whole
from featurectl.kernels.convert import Problem, Raw
from featurectl.offline.fields import nested
from featurectl.offline.readers.jsonl import parse_objects
from featurectl.settings import Settings
from featurectl.streaming.messages.jsontext import parse_lines

MAX_BYTES = 16_000_000
_TOO_LARGE = Problem("", None, f"this message is over {MAX_BYTES:,} bytes")
_FRAMED = b"\0"
"""Opens a message that was written against a schema registry, and no JSON."""


class Decoder:
    def __init__(self, settings: Settings) -> None:
        self._framed: Callable[[bytes], dict[str, Any] | Problem] = _needs_registry
        if settings.schema_registry_url:
            try:
                from featurectl.streaming.messages.framed import FramedDecoder
            except ImportError:
                hint = 'run `pip install "featurectl[schema-registry]"`'
                raise InputError("`schema_registry_url` is set, but its client is not installed", hint) from None
            self._framed = FramedDecoder(settings)

    def columns(
        self, source: Source, values: Sequence[bytes]
    ) -> tuple[dict[str, Raw], Sequence[int], dict[int, Problem]]:
        """The source's columns, the index of each row's message, and what is wrong with each of the others."""
        if max(map(len, values), default=0) > MAX_BYTES:
            large = [index for index, value in enumerate(values) if len(value) > MAX_BYTES]
            kept, rows, faults = self.columns(source, [value * (len(value) <= MAX_BYTES) for value in values])
            return kept, rows, faults | dict.fromkeys(large, _TOO_LARGE)
        if not source.paths and (table := _in_bulk(source, values)) is not None:
            return {name: whole(table[name]) for name in table.column_names}, range(len(values)), {}
        records, indexes, problems = parse_objects(values)
        if framed := [index for index in problems if values[index].startswith(_FRAMED)]:
            found = dict(zip(indexes, records, strict=True))
            for index in framed:
                decoded = self._framed(values[index])
                if isinstance(decoded, Problem):
                    problems[index] = decoded
                else:
                    found[index] = decoded
                    del problems[index]
            indexes = sorted(found)
            records = [found[index] for index in indexes]
        columns: dict[str, Raw] = {}
        paths = dict(source.paths)
        for column in source.columns:
            name = column.name
            raw = [nested(r, name, paths[name]) for r in records] if name in paths else [r.get(name) for r in records]
            columns[name] = _times(raw) if column.type == TIMESTAMP else raw
        return columns, indexes, problems


def _in_bulk(source: Source, values: Sequence[bytes]) -> pa.Table | None:
    """A shortcut for flat objects whose values have their columns' own types. It gives up on anything else."""
    data = b"\n".join(values)
    # With one brace in each, at its start, no object can hide beside another or span two messages.
    starts = np.cumsum(np.fromiter(map(len, values), np.int64, len(values)) + 1)[:-1]
    if not np.array_equal(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("{")), np.append(0, starts)):
        return None
    first = next(iter(parse_objects(values[:1])[0]), {})
    millis = [c.name for c in source.columns if c.type == TIMESTAMP and not isinstance(first.get(c.name), str)]
    plain = {"timestamp": pa.string(), "vector": pa.list_(pa.float64())}
    types = {c.name: plain.get(c.type.kind) or arrow_type(c.type) for c in source.columns}
    try:
        data.decode()
        table = parse_lines(data, pa.schema(types | dict.fromkeys(millis, pa.int64())))
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None
    for name in millis:
        if not all(bound is None or _is_time(bound) for bound in pc.min_max(table[name]).as_py().values()):
            return None
        table = table.set_column(table.column_names.index(name), name, table[name].cast(pa.timestamp("ms", "UTC")))
    return table if table.num_rows == len(values) else None


def _needs_registry(_: bytes) -> Problem:
    return Problem("", None, "this is not JSON; if it is Avro or Protobuf, set `schema_registry_url`")


def _times(values: list[Any]) -> Raw:
    """In a message a number is epoch milliseconds, however small. In a file its size tells its unit."""
    kinds = set(map(type, values))
    if kinds == {int} and _is_time(min(values)) and _is_time(max(values)):
        return pa.array(values, pa.timestamp("ms", "UTC"))
    if kinds.isdisjoint((int, float)):
        return values
    return [np.datetime64(math.floor(value * 1_000), "us") if _is_time(value) else value for value in values]


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and times.EARLIEST <= value * 1_000 <= times.LATEST
