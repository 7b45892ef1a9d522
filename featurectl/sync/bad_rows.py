"""What becomes of an origin's bad rows: the first stops the batch, unless the user has asked to set them aside."""

import json
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from featurectl.compiler.plan import Source
from featurectl.formats.convert import Problem
from featurectl.platform.errors import InputError, shown
from featurectl.platform.workspace import Workspace
from featurectl.sync.cursors import digest

BadRow: TypeAlias = tuple[Mapping[str, Any], Problem]
"""A row's values by their declared names, and what is wrong with it."""
_MOST_REMEMBERED = 10_000


def new_file(workspace: Workspace, source: str) -> Path:
    """Returns a path for a run's bad rows, beside those of `ingest`."""
    return workspace.folder("bad-rows") / f"{source}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:8]}.jsonl"


class BadRows:
    """The bad rows of one batch."""

    def __init__(self, source: Source, file: Path | None, skipped: Collection[str]) -> None:
        """Rows are set aside in `file`, or refused if there is none. Those `skipped` have been set aside before."""
        self._source = source
        self._file = file
        self._earlier = dict.fromkeys(skipped)
        self._met: dict[str, None] = {}
        self.count = 0
        """How many have been set aside in this batch."""

    def meet(self, rows: Iterable[BadRow], remedy: str) -> None:
        """Raises an InputError for the first row that is new, or else writes them all down before the batch commits."""
        lines = []
        for values, problem in rows:
            row_hash = digest([problem.column, values])
            is_new = row_hash not in self._earlier and row_hash not in self._met
            self._met[row_hash] = None
            if not is_new:
                continue
            if self._file is None:
                mark = "," if problem.column else ":"
                hint = f"{remedy}; or pass `--skip-bad-rows` to set such rows aside"
                raise InputError(f"the row with {self._name_of(values)}{mark} {problem}", hint)
            record = {**asdict(problem), "text": json.dumps(values, default=str, ensure_ascii=False)}
            lines.append(json.dumps(record, default=str, ensure_ascii=False) + "\n")
        if self._file and lines:
            with self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)
            self.count += len(lines)

    def remembered(self) -> tuple[str, ...]:
        """Returns the hashes to keep: all of this batch's, and the latest others. A forgotten row is only met anew."""
        if self._met.keys() <= self._earlier.keys():
            return tuple(self._earlier)
        others = [row_hash for row_hash in self._earlier if row_hash not in self._met]
        return (*others[-_MOST_REMEMBERED:], *self._met)

    def _name_of(self, values: Mapping[str, Any]) -> str:
        """Returns the words by which a person finds a row: its key or its id, or else its first few values."""
        source = self._source
        names = [name for name in source.key or [source.id] if name and values.get(name) is not None]
        names = names or list(dict.fromkeys([*list(values)[:3], source.time]))
        return ", ".join(f"`{name}` {_spelled(values[name])}" for name in names)


def _spelled(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, np.datetime64 | datetime):
        return str(value).removesuffix(".000000")
    return shown(value, repr if isinstance(value, str) else str)
