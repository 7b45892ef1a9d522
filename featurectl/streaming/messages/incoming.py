"""Reads the messages of a user's topic into columns, ready to be validated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.compiler.types import TIMESTAMP
from featurectl.errors import InputError
from featurectl.kernels.convert import Problem, Raw
from featurectl.offline.readers.jsonl import parse_objects
from featurectl.settings import Settings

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

    def columns(self, source: Source, values: Sequence[bytes]) -> tuple[dict[str, Raw], list[int], dict[int, Problem]]:
        """The source's columns, the index of each row's message, and what is wrong with each of the others."""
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
        for column in source.columns:
            name = column.name
            raw = [record.get(name) for record in records]
            columns[name] = _times(raw) if column.type == TIMESTAMP else raw
        return columns, indexes, problems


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
