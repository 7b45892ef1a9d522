"""What every file reader gives."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurectl.charsets import is_utf8, western_word
from featurectl.errors import InputError, suggest, suggest_renaming
from featurectl.kernels.convert import Problem
from featurectl.kernels.frames import Frame
from featurectl.offline.readers import headers
from featurectl.offline.readers.streams import open_stream, pieces_of
from featurectl.offline.readers.style import Style
from featurectl.offline.writers import json_value

BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class BadRow:
    file: str
    unit: str
    """`line`, or `row` in a file without lines."""
    number: int
    problem: Problem
    text: str

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}{',' if self.problem.column else ':'} {self.problem}"


@dataclass(frozen=True)
class Batch:
    frame: Frame
    locate: Callable[[dict[int, Problem]], list[BadRow]]
    """Places the frame's bad rows, along with those that could not even be split into columns, in file order."""

    def __post_init__(self) -> None:
        self.frame.is_file = True


class Reader(ABC):
    separator = ""
    """Of a CSV file, once its header has been read."""
    has_twins = False
    """Whether columns were left out for having one name, as they are when none is asked for."""
    is_sheet = False
    """Whether a cell may have become a number or a date only because it looked like one."""

    def __init__(self, path: Path, nulls: Sequence[str], style: Style) -> None:
        self.path, self.nulls, self.style = path, list(nulls), style
        self.size = path.stat().st_size
        self.position = 0
        """How many of the file's bytes have been read."""
        self.warnings: dict[str, None] = {}
        self.unnamed: set[str] = set()
        """What it calls the columns that have no name."""
        self.required: Sequence[str] = ()
        """The names by which its header was last found."""
        self._is_western: bool | None = None

    @abstractmethod
    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        """At least one batch, with those of the `wanted` columns that the file has, or with all if None.

        A file with a header must have the `required` ones. `hints` adds advice for when a given one is missing.
        """

    @property
    def is_untyped(self) -> bool:
        """Whether a number may come as text. In JSON and Parquet, text is text on purpose."""
        return bool(self.separator) or self.is_sheet

    def part(self, required: Sequence[str]) -> str:
        """Which of its tables is read, if the file can hold several."""
        return ""

    def warn(self, text: str) -> None:
        self.warnings[f"{self.path}{text}"] = None

    def _match(
        self,
        header: Sequence[str],
        wanted: Sequence[str] | None,
        required: Sequence[str],
        hints: Mapping[str, str] | None,
    ) -> dict[int, str]:
        """The columns to read, by their index. A name in another case or with stray spaces matches too."""
        named, self.required = headers.renamed(header, wanted or required), required
        for name in required:
            if name not in named:
                hint = suggest_renaming(name, filter(None, header)) + (hints or {}).get(name, "")
                raise InputError(f"{self.path} has no column `{name}`", hint)
        for order, index in enumerate([index for index, name in enumerate(named) if not name.strip()]):
            named[index] = f"column {index + 1}" if order else ""
            self.unnamed.add(named[index])
        columns = {index: name for index, name in enumerate(named) if wanted is None or name in wanted}
        for index, name in list(columns.items()):
            if named.count(name) > 1:
                if wanted or required:
                    raise InputError(f"{self.path} has two columns named `{name}`", "rename or remove one of them")
                self.warn(f" has two columns named `{name}`, so both are left out")
                self.has_twins = True
                del columns[index]
        if not columns:
            raise InputError(f"{self.path} has none of the columns", suggest("", header, "file's columns"))
        return columns

    def _header_among(self, rows: Sequence[Sequence[str]], declared: Sequence[str]) -> int:
        index = headers.find_header(rows, declared)
        named = [place for place, name in enumerate(rows[index]) if name.strip()]
        full = [row for row in rows[:index] if len(row) == len(rows[index]) and all(row[place] for place in named)]
        if full and len(named) > 2:
            self.warn(f": the rows above the header are left out, though {len(full)} of them may be data")
        return index

    def _as_utf8(self, data: bytes) -> bytes:
        """Of whole characters. What is neither UTF-8 nor Windows-1252 throughout stays, to be refused row by row."""
        if self._is_western is None and not data.isascii():
            self._is_western = False
            if not is_utf8(data):
                with open_stream(self.path, self.style.encoding) as stream:
                    pieces, hint = pieces_of(stream, BATCH_BYTES // 4), "name its encoding with `--encoding`"
                    word = None if stream.is_declared else western_word(str(self.path), pieces, hint)
                if word is not None:
                    self._is_western = True
                    self.warn(f" is read as Windows-1252. If {word!r} is wrong, name another with `--encoding`")
        return data.decode("cp1252").encode() if self._is_western else data

    def _bad_record(self, unit: str, number: int, problem: Problem, record: Any) -> BadRow:
        return BadRow(str(self.path), unit, number, problem, json.dumps(record, default=json_value))
