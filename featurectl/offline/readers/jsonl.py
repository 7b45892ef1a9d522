"""JSON Lines: one object on each line. An object may leave out the columns that are null."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json

from featurectl.errors import InputError
from featurectl.kernels.convert import Problem
from featurectl.kernels.frames import Records
from featurectl.offline.readers.base import BATCH_BYTES, BadRow, Batch, Reader
from featurectl.offline.readers.streams import open_stream


def parse_objects(texts: Sequence[bytes]) -> tuple[list[dict[str, Any]], list[int], dict[int, Problem]]:
    """The JSON objects among the texts, the index of each, and what is wrong with each of the others."""
    records: list[dict[str, Any]] = []
    indexes: list[int] = []
    malformed: dict[int, Problem] = {}
    for index, text in enumerate(texts):
        try:
            record = from_json(text)
        except ValueError as error:
            malformed[index] = Problem("", None, f"this is not JSON: {str(error).partition(' at line')[0]}")
            continue
        if isinstance(record, dict):
            records.append(record)
            indexes.append(index)
        else:
            malformed[index] = Problem("", None, "this is not a JSON object")
    return records, indexes, malformed


class JsonLinesReader(Reader):
    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        with open_stream(self.path) as stream:
            if stream.data.peek(3).startswith(codecs.BOM_UTF8):
                stream.data.read(3)
            if stream.data.peek(64).lstrip().startswith(b"[") and self.path.suffix == ".json":
                hint = "write one object on each line, as pandas does with `to_json(orient='records', lines=True)`"
                raise InputError(f"{self.path} is a JSON array, not JSON Lines", hint)
            first = 1
            # Python objects take several times the room of their text.
            while lines := stream.data.readlines(BATCH_BYTES // 2):
                self.position = stream.file.tell()
                yield self._batch(lines, first)
                first += len(lines)
        yield self._batch([], first)

    def _batch(self, lines: list[bytes], first: int) -> Batch:
        records, indexes, malformed = parse_objects(lines)
        malformed = {index: problem for index, problem in malformed.items() if lines[index].strip()}
        return Batch(Records(records, str(self.path)), partial(self._locate, lines, first, indexes, malformed))

    def _locate(
        self,
        lines: list[bytes],
        first: int,
        indexes: list[int],
        malformed: dict[int, Problem],
        problems: dict[int, Problem],
    ) -> list[BadRow]:
        bad = malformed | {indexes[row]: problem for row, problem in problems.items()}
        return [
            BadRow(
                str(self.path),
                "line",
                first + index,
                bad[index],
                lines[index].decode(errors="backslashreplace").strip(),
            )
            for index in sorted(bad)
        ]
