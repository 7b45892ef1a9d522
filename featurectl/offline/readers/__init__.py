"""Reads CSV, Parquet, JSON and workbooks, plain or compressed, one bounded batch at a time."""

import re
from collections.abc import Sequence
from pathlib import Path

from featurectl.errors import InputError
from featurectl.offline.readers.base import Reader
from featurectl.offline.readers.csv import CsvReader
from featurectl.offline.readers.jsonl import JsonArrayReader, JsonLinesReader
from featurectl.offline.readers.parquet import ParquetReader
from featurectl.offline.readers.streams import open_stream
from featurectl.offline.readers.style import Style
from featurectl.offline.readers.xlsx import XlsxReader

_FORMATS = "CSV, Parquet, JSON or xlsx"
_CONTROL = re.compile(rb"[\0\2-\10\16-\31]")


def open_reader(path: Path, nulls: Sequence[str] = (), style: Style | None = None) -> Reader:
    """The content decides the format, whatever the file is called."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}", f"name a {_FORMATS} file")
    style = style or Style()
    with open_stream(path, style.encoding) as stream:
        start = stream.data.read(4096)
    return _reader_for(path, start)(path, nulls, style)


def _reader_for(path: Path, start: bytes) -> type[Reader]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if start.startswith(b"PAR1") and (".parquet" in suffixes or b"\x15" in start[4:6]):
        return ParquetReader
    if start.startswith(b"PK\x03\x04"):
        return XlsxReader
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old .xls workbook, or has a password", "save it as .xlsx, with no password")
    if re.match(rb"\s*(\[\s*[{\]]|\{[ \t]*[\r\n])", start):
        return JsonArrayReader
    if re.match(rb'\s*\{\s*["}]', start) or {".jsonl", ".ndjson", ".json"} & suffixes:
        return JsonLinesReader
    if 25 * len(_CONTROL.findall(start)) > len(start) or path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is not {_FORMATS}", "save it in one of those formats")
    return CsvReader
