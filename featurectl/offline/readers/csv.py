"""CSV. The file is cut into blocks of whole rows, and Arrow splits each into columns of text.

Arrow says neither which line a row came from nor that a stray quote has swallowed the rows after it. So the cutting
checks the quotes, and a block with anything wrong in it is walked again, row by row.
"""

import codecs
import csv
import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from featurectl.errors import InputError
from featurectl.kernels.convert import Problem
from featurectl.kernels.frames import frame_of
from featurectl.offline.readers.base import BATCH_BYTES, BadRow, Batch, Reader
from featurectl.offline.readers.streams import open_stream

_SEPARATORS = ",\t;|"
_MAX_ROW_BYTES = 16 << 20
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")


class _Dialect:
    def __init__(self, separator: str) -> None:
        self.separator = separator
        edge = re.escape(separator).encode() + rb"\r\n"
        # A quote opens a value only at its start, and must then close it at its end. Elsewhere it is just text.
        quoted = rb'(?<![^%b])"(?:[^"]++|"")*+"(?![^%b])' % (edge, edge)
        row = rb'(?:[^"\r\n]++|%b|(?<=[^%b])")*+(?:\r\n?|\n|\Z)' % (quoted, edge)
        self.row = re.compile(row)
        self.rows = re.compile(rb"(?:%b)*+" % row)

    def fields(self, text: bytes) -> list[str]:
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        lines = io.StringIO(text.decode(errors="backslashreplace"), newline="")
        return next(csv.reader(lines, delimiter=self.separator), [])


@dataclass(frozen=True)
class _Block:
    data: bytes
    line: int
    well_quoted: bool


class CsvReader(Reader):
    def __init__(self, path: Path, nulls: Sequence[str]) -> None:
        super().__init__(path)
        self._nulls = list(nulls)

    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        with open_stream(self.path) as stream:
            start = stream.data.read(1 << 20).removeprefix(codecs.BOM_UTF8)
            text = start.lstrip(b"\r\n")
            if not text.strip():
                raise InputError(f"{self.path} is empty", "a CSV file starts with a line of column names")
            options = [(d, d.row.match(text)) for d in map(_Dialect, _SEPARATORS)]
            headers = [(d.fields(match[0]), match.end(), d) for d, match in options if match]
            if not headers:
                raise InputError(f"{self.path}: a quote in the header is not closed", "close it, or remove it")
            header, length, dialect = max(headers, key=lambda h: (len(set(required) & set(h[0])), len(h[0])))
            if len(header) > 1 and all(name.startswith(" ") and name not in required for name in header[1:]):
                hint = "remove those spaces, which would otherwise become part of each key and string"
                raise InputError(f"{self.path} has a space after each separator", hint)
            columns = self._match(header, wanted, required, hints)
            length += len(start) - len(text)
            for block in self._blocks(stream.data, dialect, start[length:], 1 + _lines_in(start[:length])):
                self.position = stream.file.tell()
                table, clean = self._table(block, dialect, len(header), columns)
                yield Batch(frame_of(table, str(self.path)), partial(self._locate, block, dialect, len(header), clean))

    def _blocks(self, data: io.BufferedReader, dialect: _Dialect, buffer: bytes, line: int) -> Iterator[_Block]:
        while True:
            buffer += data.read(max(0, BATCH_BYTES + _MAX_ROW_BYTES - len(buffer)))
            last = not data.peek(1)
            # A row that starts before `enough` ends inside the buffer, or else it is broken.
            enough = len(buffer) if last else len(buffer) - _MAX_ROW_BYTES
            end, well_quoted = 0, True
            while end < enough:
                limit = _end(_LINE, buffer, enough)
                end = _end(dialect.rows, buffer, end, limit) if buffer.find(b'"', end, limit) >= 0 else limit
                if end < limit:
                    row = dialect.row.match(buffer, end)
                    end, well_quoted = row.end() if row else _end(_LINE, buffer, end), well_quoted and bool(row)
            if end == len(buffer) and not last:
                hint = f"check that the file is CSV, with no row longer than {_MAX_ROW_BYTES >> 20} MiB"
                raise InputError(f"{self.path}: a row at or after line {line} is too long", hint)
            block, buffer = _Block(buffer[:end], line, well_quoted), buffer[end:]
            yield block
            if last:
                return
            line += _lines_in(block.data)

    def _table(self, block: _Block, dialect: _Dialect, width: int, columns: dict[int, str]) -> tuple[pa.Table, bool]:
        """The block's well-formed rows, and whether those are all of them."""
        names = [str(index) for index in range(width)]

        def parse(data: bytes) -> pa.Table:
            # The empty line keeps Arrow from refusing an empty block, or taking a value's first bytes for a BOM.
            table = pyarrow.csv.read_csv(
                pa.BufferReader(b"\n" + data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 2, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.binary()),
                    include_columns=[names[index] for index in columns],
                    null_values=self._nulls,
                    strings_can_be_null=bool(self._nulls),
                ),
            )
            return table.rename_columns(list(columns.values()))

        empty_row = dialect.separator.encode() * max(width - 1, 1)
        has_empty_row = block.data.startswith(empty_row) or any(end + empty_row in block.data for end in (b"\n", b"\r"))
        if block.well_quoted and not has_empty_row:
            with suppress(pa.ArrowInvalid):
                return parse(block.data), True
        well_formed = (text for _, text, fields in _rows(block, dialect, width) if fields and len(fields) == width)
        return parse(b"".join(well_formed)), False

    def _locate(
        self, block: _Block, dialect: _Dialect, width: int, clean: bool, problems: dict[int, Problem]
    ) -> list[BadRow]:
        if clean and not problems:
            return []
        bad, row = [], 0
        for line, text, fields in _rows(block, dialect, width):
            if fields is None:
                problem: Problem | None = Problem("", None, "a quote is not closed at the end of its value")
            elif len(fields) != width:
                problem = Problem("", None, f"the header has {width} fields, but this row has {len(fields)}")
            else:
                problem, row = problems.get(row), row + 1
            if problem:
                bad.append(
                    BadRow(str(self.path), "line", line, problem, text.decode(errors="backslashreplace").rstrip("\r\n"))
                )
        return bad


def _rows(block: _Block, dialect: _Dialect, width: int) -> Iterator[tuple[int, bytes, list[str] | None]]:
    """Each row's line, text and fields. A line with a broken quote counts as a row, and has no fields."""
    data, line, start = block.data, block.line, 0
    while start < len(data):
        row = dialect.row.match(data, start)
        text = data[start : row.end() if row else _end(_LINE, data, start)]
        # Nothing but separators is how spreadsheets save an empty row.
        if text.strip(dialect.separator.encode() + b"\r\n") and (width == 1 or text.strip(b" \r\n")):
            yield line, text, dialect.fields(text) if row else None
        line, start = line + _lines_in(text), start + len(text)


def _end(pattern: re.Pattern[bytes], data: bytes, start: int, stop: int = sys.maxsize) -> int:
    match = pattern.match(data, start, stop)
    return match.end() if match else start


def _lines_in(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
