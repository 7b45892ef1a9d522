"""Reads CSV, Parquet, JSON and workbooks, plain or compressed, one bounded batch at a time.

`open_reader`, below, is the way in. The modules are these:

- `inputs.py` finds the files behind a path, and `streams.py` unpacks and decodes them.
- `base.py` has the interface, and `folders.py` reads the parts of a folder as one table.
- `csv.py`, `parquet.py`, `jsonl.py` and `xlsx.py` each read one format.
- `dialects.py`, `sniffing.py`, `quoting.py` and `doubts.py` are about how a CSV file is written.
- `headers.py` finds a header and matches its names, `nulls.py` applies `--null`, and `style.py` holds the other flags.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from featurectl.formats.readers.base import FileReader, Reader
from featurectl.formats.readers.csv import CsvReader
from featurectl.formats.readers.folders import FolderReader
from featurectl.formats.readers.inputs import STANDARD_INPUT, Input, file_input, folder_inputs
from featurectl.formats.readers.jsonl import JsonArrayReader, JsonLinesReader
from featurectl.formats.readers.parquet import ParquetReader
from featurectl.formats.readers.streams import open_stream
from featurectl.formats.readers.style import Style
from featurectl.formats.readers.xlsx import XlsxReader
from featurectl.platform.errors import InputError

_FORMATS = "CSV, Parquet, JSON or xlsx"
_EMPTY = re.compile(rb"\s*+(\[\s*\]\s*)?")
_CONTROL = re.compile(rb"[\0\2-\10\16-\31]")


def open_reader(path: Path, nulls: Sequence[str] = (), style: Style | None = None) -> Reader:
    """Opens a file, a folder of parts, or `-` for standard input. The content decides the format, not the name."""
    style = style or Style()
    if path != STANDARD_INPUT and path.is_dir():
        return _open_folder(path, nulls, style)
    input_ = file_input(path)
    reader = open_file(input_, nulls, style)
    if reader is None:
        raise InputError(f"{input_.path} is empty", "check the export or the command that wrote it")
    return reader


def _open_folder(path: Path, nulls: Sequence[str], style: Style) -> FolderReader:
    readers = [open_file(input_, nulls, style) for input_ in folder_inputs(path)]
    parts = [reader for reader in readers if reader is not None]
    if not parts:
        hint = f"name a {_FORMATS} file, or a folder of them. Names that start with `_` or `.` are passed over"
        raise InputError(f"{path} is a folder with no data in it", hint)
    return FolderReader(path, parts)


def open_file(input_: Input, nulls: Sequence[str], style: Style) -> FileReader | None:
    """Returns the file's reader, or None if it is empty, which is ordinary only for a part of a folder."""
    with open_stream(input_, style.encoding) as stream:
        start = stream.data.read(4096)
        if _EMPTY.fullmatch(start) and not stream.data.peek(1):
            return None
    return _reader_for(input_.path, start)(input_, nulls, style)


def _reader_for(path: Path, start: bytes) -> type[FileReader]:
    """Chooses a reader by the first bytes of the unpacked file. The name only breaks ties."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if start.startswith(b"PAR1") and (".parquet" in suffixes or b"\x15" in start[4:6]):
        return ParquetReader
    if start.startswith(b"PK\x03\x04"):
        return XlsxReader
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old .xls workbook, or has a password", "save it as .xlsx, with no password")
    if 25 * len(_CONTROL.findall(start)) > len(start):  # It is not text.
        hint = "save it in one of those formats. For UTF-16 with no byte order mark, pass `--encoding utf-16-le`"
        raise InputError(f"{path} is not {_FORMATS}", hint)
    if re.match(rb"\s*(\[\s*[{\]]|\{[ \t]*[\r\n])", start):
        return JsonArrayReader
    if re.match(rb'\s*\{\s*["}]', start) or {".jsonl", ".ndjson", ".json"} & suffixes:
        return JsonLinesReader
    if path.suffix.lower() == ".parquet":
        raise InputError(f"{path} is not {_FORMATS}", "save it in one of those formats")
    return CsvReader
