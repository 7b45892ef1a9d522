"""Reads CSV, Parquet and JSON Lines, plain or compressed, one bounded batch at a time."""

import codecs
from collections.abc import Sequence
from pathlib import Path

from featurectl.errors import InputError
from featurectl.offline.readers.base import Reader
from featurectl.offline.readers.csv import CsvReader
from featurectl.offline.readers.jsonl import JsonLinesReader
from featurectl.offline.readers.parquet import ParquetReader
from featurectl.offline.readers.streams import open_stream


def open_reader(path: Path, nulls: Sequence[str] = ()) -> Reader:
    """The content decides the format, whatever the file is called."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}", "name a CSV, Parquet or JSON Lines file")
    with open_stream(path) as stream:
        start = stream.data.read(4096)
    if start.startswith(b"PAR1") and (path.suffix == ".parquet" or b"\x15" in start[4:6]):
        return ParquetReader(path)
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.startswith(b"{") or {".jsonl", ".ndjson", ".json"} & set(path.suffixes[-2:]):
        return JsonLinesReader(path)
    if b"\0" in start or path.suffix == ".parquet":
        raise InputError(f"{path} is not CSV, Parquet or JSON Lines", "save it in one of those formats")
    return CsvReader(path, nulls)
