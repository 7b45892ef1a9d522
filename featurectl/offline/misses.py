"""Notices a join whose spine misses its events. Its training set would be all zeros and nulls, and look valid."""

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED, DELETED
from featurectl.eventlog.duck import Duck, connect
from featurectl.eventlog.reader import ARRIVED, POSITION, Range, SourceReader
from featurectl.kernels.columns import raw_values
from featurectl.offline.join import Join, Scan, needed
from featurectl.offline.versions import may_count
from featurectl.platform.workspace import Workspace

# A few rows may well be all newcomers.
_FEWEST_ROWS = 50
_FIRST_TRY = 1_000


class Misses:
    """Follows the slices of one join's spine, and then gives its warnings."""

    def __init__(self, join: Join, time: str) -> None:
        self._join = join
        self._time = time
        self._rows = 0
        self._first = times.LATEST
        self._last = times.EARLIEST
        self._example_keys: dict[Scan, str] = {}

    def see(self, spine: dict[str, pa.Array]) -> None:
        """Notes a slice of the spine, before it is joined."""
        spine_times = raw_values(spine[self._time], np.int64)
        if not len(spine_times):
            return
        self._rows += len(spine_times)
        self._first = min(self._first, int(spine_times.min()))
        self._last = max(self._last, int(spine_times.max()))
        for scan in self._unmet():
            keys = (f"{name}={spine[name][0].as_py()!r:.60}" for name in scan.request_columns)
            self._example_keys.setdefault(scan, ", ".join(keys))

    def probe(self, duck: Duck, spine: dict[str, pa.Array]) -> None:
        """Looks for one event of a slice, for a join that runs elsewhere and so does not say what it has met."""
        if not len(spine[self._time]):
            return
        for scan in self._unmet():
            if not self._join.readers[scan.source].is_cheap_to_scan or self._has_event(duck, scan, spine):
                self._join.met.add(scan)

    def warnings(self) -> list[str]:
        """Returns a warning for each scan that has met no event, with the likeliest cause."""
        if self._rows < _FEWEST_ROWS:
            return []
        return [self._warning(scan) for scan in self._unmet()]

    def unstated_arrivals(self, workspace: Workspace) -> list[str]:
        """Returns warnings of history that a join as known hides only because its `@arrived` column is empty."""
        if not self._rows:
            return []
        warnings = {}
        for scan in self._join.scans:
            reader = self._join.readers[scan.source]
            arrived = reader.source.arrived
            if not arrived or scan.source not in self._join.as_known or not reader.is_cheap_to_scan:
                continue
            with connect(workspace) as duck:
                hides_some = self._hides_unstated(duck, reader, arrived, self._reach(scan))
            if hides_some:
                warnings[scan.source] = (
                    f"some events of `{scan.source}` have nothing in `{arrived}`, their `@arrived` column, "
                    "so rows from before they were ingested do not see them. To count them anyway, pass `--hindsight` "
                    "(`as_known=False`)"
                )
        return list(warnings.values())

    def _unmet(self) -> list[Scan]:
        return [scan for scan in self._join.scans if scan not in self._join.met]

    def _reach(self, scan: Scan) -> Range:
        """Returns the events that the rows so far can see."""
        return needed(list(self._join.scans[scan].values()), np.array([self._first, self._last]))

    def _has_event(self, duck: Duck, scan: Scan, spine: dict[str, pa.Array]) -> bool:
        reader = self._join.readers[scan.source]
        spine_times = raw_values(spine[self._time], np.int64)
        within = needed(list(self._join.scans[scan].values()), spine_times)
        names = list(scan.key_columns)
        tests = ["true"]
        if scan.source in self._join.as_known:
            names.append(ARRIVED)
            tests.append(f"epoch_us({reader.field(ARRIVED)}) < {within.until:d}")
        if reader.source.key:
            names += [CHANGED, DELETED]
            tests.append(may_count(reader, within))
        where = f"WHERE {' AND '.join(tests)}"
        events = reader.scan(duck, names, within)
        if events is None:
            return False
        same_key = " AND ".join(f"{reader.field(name)} = k{index}" for index, name in enumerate(scan.key_columns))
        # The first few rows nearly always settle it.
        for count in sorted({min(len(spine_times), _FIRST_TRY), len(spine_times)}):
            columns = {f"k{index}": spine[name][:count] for index, name in enumerate(scan.request_columns)}
            keys = duck.table("keys", columns)
            if duck.fetch(f"SELECT 1 FROM {events} SEMI JOIN {keys} ON {same_key} {where} LIMIT 1").num_rows:
                return True
        return False

    def _hides_unstated(self, duck: Duck, reader: SourceReader, arrived: str, within: Range) -> bool:
        """Returns whether an event with nothing in its `arrived` column is hidden from rows that should see it."""
        events = reader.scan(duck, [arrived, ARRIVED, POSITION], within)
        if events is None:
            return False
        bounds = reader.file_bounds()
        from_file = f"{reader.field(POSITION)} BETWEEN {bounds[0]:d} AND {bounds[-1] - 1:d}" if bounds else "false"
        # A pushed or streamed event is stamped as it arrives, so it is in doubt only if no row at all can see it.
        horizon = f"CASE WHEN {from_file} THEN {self._first:d} ELSE {self._last:d} END"
        is_hidden = f"{reader.field(arrived)} IS NULL AND epoch_us({reader.field(ARRIVED)}) >= {horizon}"
        return bool(duck.fetch(f"SELECT 1 FROM {events} WHERE {is_hidden} LIMIT 1").num_rows)

    def _warning(self, scan: Scan) -> str:
        lookups = dict.fromkeys(name.split(".")[0] for name in self._join.scans[scan])
        views = ", ".join(f"`{lookup}`" for lookup in lookups)
        cause = self._cause(scan)
        return f"none of the spine's {self._rows:,} rows has an event in {views}, so those features are empty: {cause}"

    def _cause(self, scan: Scan) -> str:
        reader = self._join.readers[scan.source]
        files = reader.files(Range())
        if not files:
            return f"source `{scan.source}` has no events. Run `featurectl ingest`"
        oldest = files[0].least(reader.field_ids[reader.source.time])
        of_spine = _span(self._first, self._last)
        spans = f"`{self._time}` is {of_spine}, and the events are {_span(oldest, reader.newest())}"
        if not reader.files(self._reach(scan)):
            return f"{spans}. Check the times, and the unit of any that were numbers"
        if reader.source.key:
            first_change = min(file.least(reader.field_ids[CHANGED]) for file in reader.files(self._reach(scan)))
            if first_change >= self._last:
                return (
                    f"`{self._time}` is {of_spine}, and the versions in reach took effect only from "
                    f"{_day(first_change)} on. A row counts from its `@changed` time, so load the earlier versions, "
                    "or join later times"
                )
        keys = f"that keys such as {self._example_keys[scan]} are written as in `{scan.source}`"
        if scan.source in self._join.as_known:
            return f"check {keys}, and that its events had arrived by then, since it is joined as known. {spans}"
        return f"check {keys}. {spans}"


def _span(first: int, last: int) -> str:
    return f"from {_day(first)} to {_day(last)}"


def _day(time: int) -> str:
    # A file with no bounds gives times that cannot be written.
    time = min(max(time, times.EARLIEST), times.LATEST)
    return times.format_time(time)[: len("YYYY-MM-DD")]
