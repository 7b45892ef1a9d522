"""Deals a keyed source's versions twice: by their rows, to find their lifetimes, and then by a view's key.

1. `read_events`, a task for each group of files, deals the versions by their `@key`.
2. `end_versions`, a task for each of those buckets, gives each version its lifetime, and deals those that may count as
   events are dealt. A bucket with a very busy row is cut into spans of change, which take turns from the newest back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from featurectl.compiler.plan import CHANGED, Feature
from featurectl.compiler.types import INT_MIN
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.reader import ARRIVED, POSITION, EventFile
from featurectl.kernels.columns import Bytes, Ints, flags, known_in, whole
from featurectl.kernels.lifetimes import FOREVER, SINCE, UNTIL, Histories
from featurectl.offline import ties
from featurectl.offline.ray import shuffle
from featurectl.offline.ray.session import Ref, start
from featurectl.offline.ray.shuffle import TIE, TIME, VALUE_PREFIX, Dealer, Events, ints, keys_in, packed, unpacked
from featurectl.offline.versions import may_count, narrowed, scan_versions
from featurectl.platform.settings import Settings

_MAY_COUNT = "may count"
_OWN_TIME = "own time"


@dataclass(frozen=True)
class Versions(Events):
    """What some features need of a keyed source: the versions that may count, with `SINCE` and `UNTIL` as values."""

    as_known: bool = False
    by_first_sight: bool = False
    """Whether a dealt row's `TIME` is when a request can first see it. `in_time_order` undoes that."""

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + 24

    def deal(self, dealer: Dealer, settings: Settings) -> list[list[Ref]]:
        """Starts both steps, and returns the results of `Dealer.deal` for each task of the second."""
        self.check_order(settings)
        source = self.reader.source
        names = [source.time, *self.key_columns, *self.columns]
        if self.as_known:
            names.append(ARRIVED)
        by_row = _ByRow(narrowed(self.reader, self.within), source.key, (), self.within, names)
        row_dealer = Dealer.sized(by_row.total_bytes, settings)
        job = replace(self, reader=self.reader.only([]))
        tasks = []
        for share in shuffle.shares(by_row.deal(row_dealer, settings)):
            spans = share.spans(row_dealer.task_bytes)
            later = None
            for number, [pieces] in enumerate(reversed(spans), 1):
                goes_on = number < len(spans)
                later, *results = start(_end_versions, 1 + dealer.results, job, dealer, later, goes_on, *pieces)
                tasks.append(results)
        return tasks

    def none(self) -> pa.Table:
        no_ints = np.zeros(0, np.int64)
        table = super().none()
        if ties.depend_on_order(self.features):
            table = table.append_column(POSITION, pa.array(no_ints))
        return self.with_lifetimes(table, no_ints, no_ints)

    def with_lifetimes(self, table: pa.Table, since: Ints, until: Ints) -> pa.Table:
        """Returns a table of events that can be dealt, as one of versions."""
        table = table.append_column(VALUE_PREFIX + SINCE, pa.array(since))
        table = table.append_column(VALUE_PREFIX + UNTIL, pa.array(until))
        if not self.by_first_sight:
            return table
        first_sight = np.maximum(since, ints(table, TIME))
        return _with_times(table.append_column(_OWN_TIME, table[TIME]), first_sight)


def in_time_order(versions: pa.Table) -> pa.Table:
    """Returns versions that were dealt `by_first_sight` with their own times as `TIME`."""
    return _with_times(versions, ints(versions, _OWN_TIME))


def still_needed(versions: pa.Table, features: Sequence[Feature]) -> pa.Table:
    """Returns those of a span's versions, dealt `by_first_sight`, that a request of a later span may see."""
    if not versions.num_rows:
        return versions
    reached = int(ints(versions, TIME).max())
    starts = (feature.window.start(reached - feature.inclusive) if feature.window else INT_MIN for feature in features)
    has_not_ended = ints(versions, VALUE_PREFIX + UNTIL) >= reached
    return versions.filter(has_not_ended & (ints(versions, _OWN_TIME) >= min(starts)))


def _with_times(table: pa.Table, times: Ints) -> pa.Table:
    return table.set_column(table.column_names.index(TIME), TIME, pa.array(times))


@dataclass(frozen=True)
class _ByRow(Events):
    """Versions whose key is their `@key`, whose `TIME` is when they changed, and whose `TIE` is their position."""

    def files(self) -> Sequence[EventFile]:
        return self.reader.files(replace(self.within, since=None, until=None))

    @property
    def scanned_columns(self) -> list[str]:
        return list(dict.fromkeys([CHANGED, POSITION, *self.key_columns, *self.columns]))

    def query(self, duck: Duck) -> str | None:
        events = scan_versions(duck, self.reader, self.scanned_columns, self.within)
        if events is None:
            return None
        return f'SELECT *, {may_count(self.reader, self.within)} AS "{_MAY_COUNT}" FROM {events}'

    def as_dealt(self, found: pa.Table) -> pa.Table:
        columns = self.typed(found)
        table = self.table(columns, ints(found, self.reader.field(CHANGED)), ints(found, self.reader.field(POSITION)))
        return table.append_column(_MAY_COUNT, found[_MAY_COUNT])


def _end_versions(
    job: Versions, dealer: Dealer, later: Bytes | None, goes_on: bool, *pieces: Bytes | None
) -> list[Any]:
    """The task for one span of a bucket of rows. Returns what the span before needs if it `goes_on`, and the dealt.

    That is one stand-in for each row's `later` versions, which comes last and counts from when the first of those does.
    """
    versions = unpacked(*pieces)
    if not versions.num_rows:
        return [later, *dealer.deal([], job.extra_bytes_per_row)]
    changed = ints(versions, TIME)
    positions = ints(versions, TIE)
    since = np.maximum(changed, ints(versions, VALUE_PREFIX + ARRIVED)) if job.as_known else changed

    rows = shuffle.keyed([whole(key) for key in keys_in(versions)], changed, positions)
    rows = rows.append_column(SINCE, pa.array(since))
    if later is not None:
        rows = pa.concat_tables([rows, unpacked(later)])
    histories = Histories.of([whole(key) for key in keys_in(rows)], ints(rows, TIME), ints(rows, TIE))
    until = histories.ends(ints(rows, SINCE))
    stand_ins = packed([_stand_ins(rows, histories, until)]) if goes_on else None

    columns = {name: whole(versions[VALUE_PREFIX + name]) for name in (*job.key_columns, *job.columns)}
    times = ints(versions, VALUE_PREFIX + job.reader.source.time)
    if ties.depend_on_order(job.features):
        table = job.table(columns, times, changed).append_column(POSITION, pa.array(positions))
    else:
        table = job.table(columns, times, positions)
    table = job.with_lifetimes(table, since, until[: len(versions)])
    counts = flags(whole(versions[_MAY_COUNT]))
    for name in job.key_columns:
        counts = counts & known_in(columns[name])
    return [stand_ins, *dealer.deal([table.filter(counts)], job.extra_bytes_per_row)]


def _stand_ins(rows: pa.Table, histories: Histories, until: Ints) -> pa.Table:
    oldest = histories.oldest
    last = np.full(len(oldest), FOREVER)
    stand_ins = shuffle.keyed([whole(key.take(oldest)) for key in keys_in(rows)], last, last)
    return stand_ins.append_column(SINCE, pa.array(np.minimum(ints(rows, SINCE), until)[oldest]))
