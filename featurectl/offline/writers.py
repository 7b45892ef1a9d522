"""Writes a training set as Parquet, CSV or JSON Lines. The file appears whole, or not at all."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.errors import InputError
from featurectl.kernels.collections import listed
from featurectl.kernels.columns import finite, whole

_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_LONGEST_NAME = 255


def format_of(path: Path) -> str:
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in path.parts):
        raise InputError(f"a name in {path!s:.80}... is over {_LONGEST_NAME} bytes", "choose a shorter one")
    suffix = (path.with_suffix("") if path.suffix in _CODECS else path).suffix.lower()
    if suffix not in _FORMATS or path.is_dir():
        raise InputError(f"cannot tell what to write to {path}", "name a file that ends in .parquet, .csv or .jsonl")
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist", "create it, or write somewhere else")
    return _FORMATS[suffix]


def json_value(value: Any) -> str:
    """For `json.dumps(default=...)`."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return times.format_time(times.to_micros(value)) if isinstance(value, datetime) else str(value)


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix)


@contextmanager
def open_writer(path: Path) -> Iterator[Callable[[pa.Table], None]]:
    kind = format_of(path)
    with (
        unfinished_file(path) as unfinished,
        pa.output_stream(str(unfinished), codec_of(path)) as sink,
        table_writer(sink, kind) as write,
    ):
        yield write


@contextmanager
def unfinished_file(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` if all goes well."""
    unfinished = path.with_name(f".{path.name:.50}.{secrets.token_hex(4)}.partial")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def table_writer(sink: pa.NativeFile, kind: str) -> Iterator[Callable[[pa.Table], None]]:
    writer: Any = None

    def write(table: pa.Table) -> None:
        nonlocal writer
        if kind == "jsonl":
            return _write_json(table, sink)
        table = _as_text(table) if kind == "csv" else table
        writer = writer or (pyarrow.csv.CSVWriter if kind == "csv" else pq.ParquetWriter)(sink, table.schema)
        writer.write_table(table)
        return None

    try:
        yield write
    finally:
        if writer:
            writer.close()


def _write_json(table: pa.Table, sink: pa.NativeFile) -> None:
    for index, column in enumerate(table.columns):
        if pa.types.is_floating(column.type):  # JSON has no NaN.
            table = table.set_column(index, table.field(index), finite(whole(column)))
    for batch in table.to_batches(20_000):
        sink.write("".join(json.dumps(row, default=json_value) + "\n" for row in listed(batch)).encode())


def _as_text(table: pa.Table) -> pa.Table:
    """Lists and structs become JSON, and whatever else Arrow cannot write to CSV becomes its text."""
    for index, column in enumerate(table.columns):
        type_ = column.type
        if not (pa.types.is_primitive(type_) or pa.types.is_decimal(type_) or pa.types.is_string(type_)):
            spell = partial(json.dumps, default=json_value) if pa.types.is_nested(type_) else json_value
            texts = [None if value is None else spell(value) for value in listed(column)]
            table = table.set_column(index, table.field(index).name, pa.array(texts, pa.string()))
    return table
