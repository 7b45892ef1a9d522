"""Reads only the new end of a file that has grown since it was loaded."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from featurectl.compiler.plan import Plan, Source
from featurectl.eventlog.file_events import FileEvents, FileOptions
from featurectl.formats.convert import Problem
from featurectl.formats.readers.base import BadRow, Reader
from featurectl.platform.errors import InputError


class Tail(FileEvents):
    """A file's events after those of its `earlier` self, which is a copy of its first bytes."""

    def __init__(
        self, reader: Reader, earlier: Reader | None, plan: Plan, source: Source, options: FileOptions
    ) -> None:
        lenient = replace(options, skip_bad_rows=True)  # Its earlier bad rows have been set aside already.
        super().__init__(reader, plan, source, lenient)
        self._skips_bad_rows = options.skip_bad_rows
        self._earlier_bad_rows: list[BadRow] = []
        self._earlier_events = 0
        self._last_earlier: pa.Table | None = None
        for table in (
            FileEvents(earlier, plan, source, lenient).tables(self._earlier_bad_rows.extend) if earlier else ()
        ):
            self._earlier_events += table.num_rows
            if table.num_rows:
                self._last_earlier = table.slice(table.num_rows - 1)

    def goes_on(self) -> bool:
        """Returns whether it had a last event, and that is still the same. It is not if its line was cut short."""
        index = self._earlier_events - 1
        if self._last_earlier is None:
            return False
        for table in super().tables(lambda _: None):
            if index < table.num_rows:
                return bool(table.slice(index, 1).equals(self._last_earlier))
            index -= table.num_rows
        return False

    def tables(self, set_aside: Callable[[list[BadRow]], None]) -> Iterator[pa.Table]:
        known = {(row.number, row.text) for row in self._earlier_bad_rows}

        def meet(rows: list[BadRow]) -> None:
            new = [row for row in rows if (row.number, row.text) not in known]
            if new and not self._skips_bad_rows:
                raise InputError(str(new[0]), "correct it, or pass `--skip-bad-rows` to set such rows aside")
            set_aside(new)

        to_pass = self._earlier_events
        for table in super().tables(meet):
            yield table.slice(min(to_pass, table.num_rows))
            to_pass = max(to_pass - table.num_rows, 0)

    def located(self, faults: Iterator[tuple[int, Problem]]) -> Iterator[BadRow]:
        return super().located((index + self._earlier_events, problem) for index, problem in faults)
