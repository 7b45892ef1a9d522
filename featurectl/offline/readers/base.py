"""What every file reader gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from featurectl.errors import InputError, suggest
from featurectl.kernels.convert import Problem
from featurectl.kernels.frames import Frame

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


class Reader(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size
        self.position = 0
        """How many of the file's bytes have been read."""

    @abstractmethod
    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        """At least one batch, with those of the `wanted` columns that the file has, or with all if None.

        A file with a header must have the `required` ones. `hints` adds advice for when a given one is missing.
        """

    def _match(
        self,
        header: Sequence[str],
        wanted: Sequence[str] | None,
        required: Sequence[str],
        hints: Mapping[str, str] | None,
    ) -> dict[int, str]:
        """The columns to read, by their index. A name in another case or with stray spaces matches too."""
        named = list(header)
        for name in wanted or required:
            if name not in named:
                named = [
                    name if _loose(own) == _loose(name) and own not in (wanted or required) else own for own in named
                ]
        for name in required:
            if name not in named:
                hint = suggest(name, header, "file's columns") + (hints or {}).get(name, "")
                raise InputError(f"{self.path} has no column `{name}`", hint)
        columns = {index: name for index, name in enumerate(named) if wanted is None or name in wanted}
        for name in columns.values():
            if named.count(name) > 1:
                raise InputError(f"{self.path} has two columns named `{name}`", "rename or remove one of them")
        return columns


def _loose(name: str) -> str:
    return name.strip().casefold()
