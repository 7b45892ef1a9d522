"""How a CSV file is written: its separator, and where its header is."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from featurectl.offline.readers import headers

LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
_SEPARATORS = ",\t;|"
# These are common in text too, so it takes the declared names, or Excel's `sep=` line, to choose one.
_RARE_SEPARATORS = "\x01^~: "
_QUOTED = rb'"(?:[^"]++|"")*+"'


class Row(NamedTuple):
    line: int
    text: bytes
    fields: list[str] | None
    """None for a line with a broken quote, which counts as a row."""
    end: int


class Dialect:
    def __init__(self, separator: str, is_padded: bool = False) -> None:
        """If it `is_padded`, the spaces around a value are not part of it."""
        self.separator, self.is_padded = separator, is_padded
        mark = re.escape(separator).encode()
        edge = mark + rb"\r\n"
        # A quote opens a value only at its start, and must then close it at its end. Elsewhere it is just text.
        row = rb'(?:[^"\r\n]++|(?<![^%b])%b(?![^%b])|(?<=[^%b])")*+' % (edge, _QUOTED, edge, edge)
        if is_padded:
            field = rb' *+(?:%b *+|(?!")[^%b]*+)' % (_QUOTED, edge)
            row = rb"%b(?:%b%b)*+" % (field, mark, field)
        self.row = re.compile(row + rb"(?:\r\n?|\n|\Z)")
        self.rows = re.compile(rb"(?:%b)*+" % self.row.pattern)
        self._padding = re.compile(rb"(?<![^%b])(?: *+(%b)| ++)|(?<! ) ++(?![^%b])" % (edge, _QUOTED, edge))

    def unpadded(self, rows: bytes) -> bytes:
        return self._padding.sub(rb"\1", rows) if self.is_padded else rows

    def split(self, data: bytes, line: int, spaces_count: bool = False) -> Iterator[Row]:
        """The rows that are not empty. Nothing but separators is how spreadsheets save an empty one."""
        start, blank = 0, self.separator.encode() + (b"\r\n" if spaces_count else b" \r\n")
        while start < len(data):
            row = self.row.match(data, start)
            text = data[start : row.end() if row else end_of(LINE, data, start)]
            start += len(text)
            if text.strip(blank):
                fields = self._fields(text) if row else None
                if fields is None or len(fields) == 1 or any(fields):
                    yield Row(line, text, fields, start)
            line += lines_in(text)

    def _fields(self, text: bytes) -> list[str]:
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        lines = io.StringIO(self.unpadded(text).decode(errors="backslashreplace"), newline="")
        return next(csv.reader(lines, delimiter=self.separator), [])


def first_rows(start: bytes, declared: Sequence[str]) -> tuple[Dialect, list[Row]]:
    """The dialect in which one of the first rows has the most declared names, or else in which they are most alike."""
    stated = re.match(rb'"?sep=([!#-~\t ])"?[\r\n]', start, re.IGNORECASE)
    found = []
    for separator in stated[1].decode() if stated else _SEPARATORS + _RARE_SEPARATORS * bool(declared):
        dialect = Dialect(separator, _is_padded(separator, start, declared))
        rows = _well_quoted(dialect, start)[bool(stated) :]
        cells = [row.fields or [] for row in rows]
        named, width = max((headers.named_in(row, declared) for row in cells), default=0), headers.usual_width(cells)
        alike = sum(len(row) == width for row in cells) * (width > 1)
        found.append(((named, separator in _SEPARATORS, alike, width), dialect, rows))
        if named == len(declared) > 1:
            break
    return max(found, key=lambda one: one[0])[1:]


def _is_padded(separator: str, start: bytes, declared: Sequence[str]) -> bool:
    """A space after each separator of the header shows that the rows have them too."""
    if separator == " " or f"{separator} ".encode() not in start or any(name != name.strip() for name in declared):
        return False
    rows = _well_quoted(Dialect(separator, True), start)
    header = rows[headers.find_header([row.fields or [] for row in rows], declared)].text if rows else b""
    bare = re.sub(_QUOTED, b"x", header.rstrip(separator.encode() + b" \r\n"))
    return bare.count(f"{separator} ".encode()) == bare.count(separator.encode()) > 0


def _well_quoted(dialect: Dialect, start: bytes) -> list[Row]:
    return [row for row in islice(dialect.split(start, 1), headers.MAX_TITLE_ROWS) if row.fields]


def end_of(pattern: re.Pattern[bytes], data: bytes, start: int, stop: int = sys.maxsize) -> int:
    match = pattern.match(data, start, stop)
    return match.end() if match else start


def lines_in(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
