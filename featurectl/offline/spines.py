"""Spines: the rows that a training set is built for, from a frame or from a file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.plan import Column
from featurectl.compiler.types import BOOL, FLOAT, INT, STRING, Type
from featurectl.errors import InputError, suggest
from featurectl.kernels.columns import known_in, whole
from featurectl.kernels.convert import Problem, Raw, convert
from featurectl.kernels.frames import Frame
from featurectl.kernels.values import NULL_WORDS
from featurectl.offline.readers.base import Reader
from featurectl.offline.readers.csv import CsvReader
from featurectl.offline.readers.parquet import ParquetReader

# What a CSV column must look like throughout to be given a type. Leading zeros and long digit strings stay text.
_LOOKS: dict[Type, str] = {
    INT: r"-?(0|[1-9][0-9]{0,17})",
    FLOAT: r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?",
    BOOL: "true|false|True|False|TRUE|FALSE",
}
_MEND = "correct the value, or drop the row"


def typed_spine(frame: Frame, columns: Sequence[Column], time: str) -> dict[str, pa.Array]:
    typed, problems = convert_spine(
        {column.name: frame.require(column.name, "the spine") for column in columns}, columns, time
    )
    for row, problem in problems.items():
        raise InputError(f"the spine, row {row + 1}, {problem}", _MEND)
    return typed


def convert_spine(
    raw: dict[str, Raw], columns: Sequence[Column], time: str | None
) -> tuple[dict[str, pa.Array], dict[int, Problem]]:
    typed: dict[str, pa.Array] = {}
    problems: dict[int, Problem] = {}
    for column in columns:
        typed[column.name], found = convert(column.name, raw[column.name], column.type)
        problems = found | problems
    if time is not None:
        for row in np.flatnonzero(~known_in(typed[time])).tolist():
            problems.setdefault(row, Problem(time, None, "is not allowed: every row needs a time"))
    return typed, dict(sorted(problems.items()))


@dataclass(frozen=True)
class Slice:
    own: pa.Table
    """The spine's columns, as they are to be written out."""
    typed: dict[str, pa.Array]
    """The columns that the join reads."""


class SpineFile:
    """Parquet columns pass through as they are. So do CSV columns if `keep_text`; otherwise they are given types."""

    def __init__(self, reader: Reader, columns: Sequence[Column], time: str, keep_text: bool) -> None:
        self._reader, self._columns, self._time = reader, columns, time
        self._required = [column.name for column in columns]
        self._keep_text = keep_text and isinstance(reader, CsvReader)
        self._types: dict[str, Any] = {}
        if isinstance(reader, CsvReader):
            self._types = self._csv_types()
        elif not isinstance(reader, ParquetReader):
            self._types = self._json_types()

    def slices(self, memory: int, extra_bytes_per_row: int) -> Iterator[Slice]:
        """At least one slice. Each fits in `memory` along with its features."""
        held: list[Slice] = []
        size, first = 0, True
        for piece in self._pieces():
            held.append(piece)
            size += piece.own.nbytes + piece.own.num_rows * extra_bytes_per_row
            if size >= memory:
                yield _drain(held)
                size, first = 0, False
        if size or first:
            yield _drain(held)

    def _pieces(self) -> Iterator[Slice]:
        for batch in self._reader.batches(None, self._required):
            frame = batch.frame
            raw = {n: frame.column(n) if n in frame.names else [None] * frame.rows for n in self._types or frame.names}
            typed, problems = convert_spine(raw, self._columns, self._time)
            for bad in batch.locate(problems):
                raise InputError(str(bad), _MEND)
            yield Slice(pa.table({name: self._own(name, column, typed) for name, column in raw.items()}), typed)

    def _own(self, name: str, raw: Raw, typed: dict[str, pa.Array]) -> pa.Array:
        if not self._types:
            return raw
        if name in typed and not self._keep_text:
            return typed[name]
        type_ = self._types[name]
        if isinstance(type_, Type):
            array, problems = convert(name, raw, type_)
            for problem in problems.values():
                raise InputError(f"{self._reader.path}, {problem}", "save the file as UTF-8")
            return array
        if type_ is None:
            return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in raw], pa.string())
        return pa.array(raw, type_)

    def _csv_types(self) -> dict[str, Any]:
        fitting: dict[str, list[Type]] = {}
        filled = set()
        for batch in self._reader.batches(None, self._required):
            for name in batch.frame.names:
                text = whole(batch.frame.column(name))
                text = text.filter(pc.invert(pc.is_in(text, pa.array([*NULL_WORDS, None], pa.binary()))))
                filled |= {name} if len(text) else set()
                candidates = fitting.get(name, [] if self._keep_text or name in self._required else list(_LOOKS))
                fitting[name] = [
                    t for t in candidates if not pc.match_substring_regex(text, f"^({_LOOKS[t]})$").false_count
                ]
            if not any(fitting.values()):
                break
        return {name: types[0] if types and name in filled else STRING for name, types in fitting.items()}

    def _json_types(self) -> dict[str, Any]:
        """None for a column whose values have no type in common. It is written out as text."""
        types: dict[str, Any] = {}
        for batch in self._reader.batches(None, self._required):
            for bad in batch.locate({}):
                raise InputError(str(bad), _MEND)
            for name in batch.frame.names:
                so_far, types[name] = types.get(name, pa.null()), None
                values = batch.frame.column(name)
                # Arrow would take true for 1.0 among floats, and Parquet has no struct without fields.
                with suppress(pa.ArrowException, OverflowError, TypeError):
                    found = pa.array(values).type
                    if not {bool, float} <= set(map(type, values)) and "struct<>" not in str(found):
                        schemas = [pa.schema({name: type_}) for type_ in (so_far, found)]
                        types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        for name in self._required:
            if types and name not in types:
                raise InputError(f"{self._reader.path} has no column `{name}`", suggest(name, types, "file's columns"))
        return types or dict.fromkeys(self._required)


def _drain(pieces: list[Slice]) -> Slice:
    typed = {name: whole(pa.chunked_array([piece.typed[name] for piece in pieces])) for name in pieces[0].typed}
    own = pa.concat_tables(piece.own for piece in pieces)
    pieces.clear()
    return Slice(own, typed)
