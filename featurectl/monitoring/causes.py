"""Names the cause of each mismatch.

An event is *due* from its own time if it arrived within `max_lag` of that, and otherwise from its arrival. Where the
source declares `@arrived` it is always due from its arrival, as it is in training. The rows are joined again, each with
only the events that were due when it was served. If that gives the served value, the rest came late. If not, the logged
count of events says how many were missing from the online row. The lag is how long the oldest of those had been due, so
it is a lower bound.

A version's own time is when it changed, and `missing_changes` says which of them a row lacked.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.layout import counters, layout_of
from featurectl.compiler.plan import Feature, Plan, Service
from featurectl.compiler.types import INT_MIN
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import ARRIVED, POSITION
from featurectl.eventlog.reader import SourceReader
from featurectl.kernels.columns import Bools, Ints, raw_values, whole
from featurectl.kernels.events import Bucket
from featurectl.kernels.lifetimes import ENDED_BY, FOREVER, KNOWN_UNTIL
from featurectl.kernels.windows import Values, WindowReader
from featurectl.monitoring.comparison import differing
from featurectl.monitoring.missing_changes import EntityChanges
from featurectl.monitoring.stored import Logged
from featurectl.monitoring.tables import SERVED, TIME, events_column, newest_column
from featurectl.offline.join import AsKnown, Join
from featurectl.platform.errors import StoreError
from featurectl.project import Project

CAUSES = ("unexplained", "ahead_of_clock", "in_flight", "late", "store_behind", "corrected", "definition_changed")
"""If a mismatch has several of these causes, the last of them is named."""
UNEXPLAINED, AHEAD, IN_FLIGHT, LATE, BEHIND, CORRECTED, CHANGED = range(len(CAUSES))
_STREAM_PATIENCE = times.MINUTE
"""A streamed event that has been on its way for longer is not in flight: the store is behind."""
_CORRECTING = 5 * times.MINUTE
"""How long the old rows may still be served after a correction, as while a Flink job is replaced."""


class _Series(NamedTuple):
    """One series of tiles, in one reading of a view."""

    reading: str
    counter: str
    """The feature that counts its events."""

    @property
    def name(self) -> str:
        """The name under which the join gives the counter's values."""
        return f"{self.reading}.{self.counter}"


class Diagnosis(AsKnown):
    """Finds the causes for rows that were served under one plan, by joining them again under that plan.

    The join runs in the constructor, and calls the methods of `AsKnown` for each bucket of events.
    """

    columns = (ARRIVED, POSITION)

    def __init__(self, project: Project, duck: Duck, logged: Logged, max_lag: int) -> None:
        super().__init__(_integers(logged, SERVED))
        self._project = project
        self._logged = logged
        self._max_lag = max_lag
        rows = len(self.horizons)
        self.lags = np.zeros(rows, np.int64)
        """For each row, how long its oldest event in flight had been on its way, at the least."""
        self.leads = np.zeros(rows, np.int64)
        """For each row, how far ahead of the clock a served event's `@arrived` was, at the least."""

        # These are by the name of a series.
        self._counters: dict[str, Feature] = {}
        self._served_counts: dict[str, Ints] = {}
        self._served_newest: dict[str, Ints] = {}
        self._causes: dict[str, Ints] = {}
        for lookup in logged.service.lookups:
            for counter in counters(logged.plan.view(lookup.view)):
                name = _Series(lookup.name, counter.name).name
                self._counters[name] = counter
                self._served_counts[name] = _integers(logged, events_column(lookup.name, counter.name))
                self._served_newest[name] = _integers(logged, newest_column(lookup.name), INT_MIN)
                self._causes[name] = np.full(rows, UNEXPLAINED)

        plan, service = _with_counters(logged.plan, logged.service)
        spine = {name: logged.column(name) for name in (TIME, *(column.name for column in service.request))}
        join = Join(plan, service, lambda name: project.logs.open_past(plan.source(name)), as_known=True)
        self._due = join(duck, spine, TIME, self)
        self._logs = {
            lookup.name: join.readers[plan.source_of(plan.view(lookup.view)).name] for lookup in service.lookups
        }

    def causes(self, name: str, training: pa.Array, size: float) -> Ints:
        """Returns an output's cause for every row, as an index into CAUSES. It has a meaning only for a mismatch."""
        logged = self._logged
        due = whole(self._due[name])
        asked_at = _integers(logged, TIME)
        found = np.full(len(due), UNEXPLAINED)
        for series in _series_behind(logged.plan, logged.service)[name]:
            is_ahead = _integers(logged, newest_column(series.reading), INT_MIN) >= asked_at
            own = np.maximum(self._causes[series.name], np.where(is_ahead, AHEAD, UNEXPLAINED))
            found = np.maximum(found, self._or_corrected(self._logs[series.reading], own))
        late_events_matter = differing(due, training, size)
        has_all_that_was_due = ~differing(logged.column(name), due, size)
        return np.where(has_all_that_was_due | (late_events_matter & (found == IN_FLIGHT)), LATE, found)

    def _or_corrected(self, log: SourceReader, found: Ints) -> Ints:
        """Returns the causes, with CORRECTED for the rows that may have been served what a correction has removed."""
        may_be_corrected = self.horizons < log.corrected_at + _CORRECTING
        if not log.source.key:  # Removing events cannot make a row that was served before seem to have lacked any.
            may_be_corrected &= (self.horizons >= log.corrected_at) | (found == UNEXPLAINED)
        return np.where(may_be_corrected, CORRECTED, found)

    def checked(self, log: SourceReader) -> SourceReader:
        """Refuses no log. A guessed arrival will do, since it only names a cause."""
        return log

    def arrivals(self, log: SourceReader, happened: Ints, columns: Mapping[str, pa.Array]) -> Ints:
        """Returns the time from which each of some events was due."""
        arrived = raw_values(columns[ARRIVED], np.int64)
        if log.source.arrived:
            return arrived
        is_prompt = (arrived - happened <= self._max_lag) & ~_is_from_file(log, raw_values(columns[POSITION], np.int64))
        return np.where(is_prompt, np.minimum(arrived, happened), arrived)

    def inspect(
        self, log: SourceReader, bucket: Bucket, rows: Ints, reader: WindowReader, values: Mapping[str, Values]
    ) -> None:
        """Compares the number of events that were due in each series with the number that was served."""
        assert reader.arrivals is not None
        is_overdue = self._is_overdue(log, raw_values(bucket.columns[POSITION], np.int64))
        overdue_before = np.concatenate(([0], np.cumsum(is_overdue[reader.arrivals.events])))
        for name in values.keys() & self._served_counts.keys():
            due = values[name].slots
            missing = due - self._served_counts[name][rows]
            # The missing events are taken to be the last that fell due.
            short = np.flatnonzero(missing > 0)
            stop = reader.arrivals.seen[short]
            first = stop - np.minimum(missing[short], due[short])
            short_rows = rows[short]
            lags = self.horizons[short_rows] - reader.arrivals.times[first]
            self._note_short(log, name, short_rows, lags, overdue_before[stop] > overdue_before[first])
            if log.source.arrived:
                self._find_early(name, rows, reader, -missing)

    def inspect_versions(
        self, log: SourceReader, bucket: Bucket, rows: Ints, groups: Ints, features: Mapping[str, Feature]
    ) -> None:
        """Compares the changes that were due with the newest that each served row had met."""
        own, ending, known_until = (
            raw_values(bucket.columns[name], np.int64) for name in (POSITION, ENDED_BY, KNOWN_UNTIL)
        )
        changes = EntityChanges(bucket, self._is_overdue(log, np.where(known_until == FOREVER, own, ending)))
        for name in features.keys() & self._served_newest.keys():
            lacked = changes.lacked(groups, self.horizons[rows], self._served_newest[name][rows], self._patience(log))
            if log.source.arrived:
                is_early = lacked.leads >= 0
                self._note_early(name, rows[is_early], lacked.leads[is_early])
            short = lacked.is_short
            self._note_short(log, name, rows[short], lacked.lags[short], lacked.is_overdue[short])

    def _note_short(self, log: SourceReader, name: str, rows: Ints, lags: Ints, is_overdue: Bools) -> None:
        """Notes rows that lacked events of a series, the oldest of which had been due for `lags`."""
        is_behind = is_overdue | (lags > self._patience(log))
        self._causes[name][rows] = np.where(is_behind, BEHIND, IN_FLIGHT)
        self.lags[rows] = np.maximum(self.lags[rows], np.where(is_behind, 0, lags))

    def _note_early(self, name: str, rows: Ints, leads: Ints) -> None:
        self._causes[name][rows] = AHEAD
        self.leads[rows] = np.maximum(self.leads[rows], leads)

    def _find_early(self, name: str, rows: Ints, reader: WindowReader, surplus: Ints) -> None:
        """Finds the rows that were served events of the log before the arrival that those state."""
        assert reader.arrivals is not None
        starts, stops = reader.ranges(self._counters[name])
        log_has_enough = self._served_counts[name][rows] <= stops - starts
        early = np.flatnonzero((surplus > 0) & log_has_enough)
        early_rows = rows[early]
        last_served = reader.arrivals.seen[early] + surplus[early] - 1
        self._note_early(name, early_rows, reader.arrivals.times[last_served] - self.horizons[early_rows])

    def _patience(self, log: SourceReader) -> int:
        """Returns for how long an event may be on its way, and still be in flight."""
        return max(self._max_lag, _STREAM_PATIENCE if log.source.origin.is_streamed else 0)

    def _is_overdue(self, log: SourceReader, positions: Ints) -> Bools:
        """Nothing is on its way to put a file's events online, nor those that the store lacks even now."""
        return _is_from_file(log, positions) | (positions >= self._reach(log))

    def _reach(self, log: SourceReader) -> int:
        """Returns the place in the log from which the online rows have no events now."""
        project = self._project
        reached = log.end
        applied = project.applied()
        if log.source.origin.is_streamed and project.stream(applied.namespace):
            return reached
        views = applied.plan.views_fed_by(log.source.name)
        with suppress(StoreError):
            for head in project.generations(applied.namespace).heads(views):
                if head.generation:
                    reached = min(reached, head.generation.position)
        return reached


def _is_from_file(log: SourceReader, positions: Ints) -> Bools:
    is_from_file: Bools = np.searchsorted(log.file_bounds(), positions, "right") % 2 == 1
    return is_from_file


def _integers(logged: Logged, name: str, null: int = 0) -> Ints:
    """Returns a logged column of counts or of times as integers."""
    return raw_values(logged.column(name).cast(pa.int64()).fill_null(null), np.int64)


def _with_counters(plan: Plan, service: Service) -> tuple[Plan, Service]:
    """Returns the plan and the service with more features, which count the events in each series of tiles."""
    added = {view.name: counters(view) for view in plan.views}
    views = tuple(replace(view, features=view.features + added[view.name]) for view in plan.views)
    lookups = []
    for lookup in service.lookups:
        names = [counter.name for counter in added[lookup.view]]
        lookups.append(replace(lookup, features=(*lookup.features, *names)))
    return replace(plan, views=views), replace(service, lookups=tuple(lookups))


def _series_behind(plan: Plan, service: Service) -> dict[str, set[_Series]]:
    """Returns the series of tiles that each output is made from, be it through other outputs."""
    of_feature: dict[str, _Series] = {}
    for lookup in service.lookups:
        view = plan.view(lookup.view)
        for series, counter in zip(layout_of(view).series, counters(view), strict=True):
            for feature in series.offsets:
                of_feature[f"{lookup.name}.{feature}"] = _Series(lookup.name, counter.name)
    of_output: dict[str, set[_Series]] = {}
    for output in service.outputs:
        behind = {of_feature[str(leaf.value)] for leaf in output.expr.leaves("feature")}
        for leaf in output.expr.leaves("column"):
            behind |= of_output.get(str(leaf.value), set())
        of_output[output.name] = behind
    return of_output
