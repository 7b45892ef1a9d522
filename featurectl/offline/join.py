"""The point-in-time join: each request row's features, as they stood at that row's time.

For each `Scan`, the spine's rows are sorted by key and time, the events of those keys are read a bucket at a time, and
the kernels sweep each bucket for its rows. The service's expressions are then computed from the features.
A keyed source's events are versions, which come with their lifetimes (see `versions`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler.aggregates import form_of
from featurectl.compiler.aggregates.contract import Table
from featurectl.compiler.plan import Column, Feature, Plan, Service
from featurectl.compiler.types import TIMESTAMP
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.reader import ARRIVED, Range, SourceReader
from featurectl.kernels.columns import Ints, from_slots, known_in, raw_values, whole
from featurectl.kernels.events import Bucket
from featurectl.kernels.expressions import Scope, service_outputs, service_schema
from featurectl.kernels.lifetimes import SINCE
from featurectl.kernels.sorting import number_keys
from featurectl.kernels.tables.results import empty_result
from featurectl.kernels.versions import VersionReader, chains
from featurectl.kernels.windows import Values, WindowReader, value_of_nothing
from featurectl.offline.buckets import read_buckets
from featurectl.offline.versions import Arriving
from featurectl.platform.errors import InputError


def spine_columns(service: Service, time: str) -> tuple[Column, ...]:
    """Returns the columns that a join reads from its spine: the service's request, and the `time` column."""
    if not isinstance(time, str):
        hint = "put each row's time in the spine, and name it"
        raise InputError(f"`time` is {time!r}, not the name of a column", hint)
    for column in service.request:
        if column.name == time and column.type != TIMESTAMP:
            raise InputError(f"`{time}` cannot be the time: it has type {column.type}", "name the spine's time column")
    return tuple(dict.fromkeys((*service.request, Column(time, TIMESTAMP))))


def check_no_clash(service: Service, names: Sequence[str], what: str) -> None:
    """Raises an InputError if one of a spine's columns has the name of an output. `what` names the spine."""
    for output in service.outputs:
        if output.name in names:
            message = f"{what} already has a column `{output.name}`, which service `{service.name}` puts out"
            raise InputError(message, "drop or rename that column")


class AsKnown:
    """Has each request row see only the events that had arrived before its horizon, or at it in an inclusive view.

    A subclass may judge arrivals in its own way, and may inspect the results.
    """

    columns: tuple[str, ...] = (ARRIVED,)
    """The columns that `arrivals` reads."""

    def __init__(self, horizons: Ints, has_horizons: bool = True) -> None:
        self.horizons = horizons
        self.has_horizons = has_horizons
        """False promises that the horizons are the rows' own times, which spares work on versions."""

    def checked(self, source: SourceReader, /) -> SourceReader:
        """Returns the reader to use. A user's table refuses if it has forgotten what it had at these horizons."""
        return source.as_known_from(int(self.horizons.min()))

    def arrivals(self, source: SourceReader, happened: Ints, columns: Mapping[str, pa.Array], /) -> Ints:
        """Returns when some events arrived. `happened` has their times, or for versions when they changed.

        It may be called from another thread.
        """
        return raw_values(columns[ARRIVED], np.int64)

    def inspect(
        self, source: SourceReader, bucket: Bucket, rows: Ints, windows: WindowReader, values: Mapping[str, Values], /
    ) -> None:
        """Does nothing. It is called with each bucket's rows of the spine, and their values by `LOOKUP.FEATURE`."""

    def inspect_versions(
        self, source: SourceReader, bucket: Bucket, rows: Ints, groups: Ints, features: Mapping[str, Feature], /
    ) -> None:
        """Does nothing. It takes the place of `inspect` for a keyed source. `groups` has each row's key."""


@dataclass(frozen=True)
class Scan:
    """One pass over a source. Lookups that read the same source by the same keys share a scan and a sort."""

    source: str
    key_columns: tuple[str, ...]
    request_columns: tuple[str, ...]


class Join:
    """Joins spines with one service's features. Calling it returns the outputs for a spine.

    Every call reads the sources as they were when this was made, so a spine joined in slices sees one history.
    `as_known` is True to join every source as known, False for none, and None for those that declare `@arrived`.
    """

    def __init__(
        self, plan: Plan, service: Service, open_source: Callable[[str], SourceReader], as_known: bool | None = None
    ) -> None:
        self.service = service
        self.scans: dict[Scan, dict[str, Feature]] = {}
        """The features that each scan gives, by `LOOKUP.FEATURE`."""
        for lookup in service.lookups:
            view = plan.view(lookup.view)
            scan = Scan(plan.source_of(view).name, tuple(key.column for key in view.keys), lookup.columns)
            features = self.scans.setdefault(scan, {})
            for name in lookup.features:
                features[f"{lookup.name}.{name}"] = view.feature(name)
        self.readers = {source: open_source(source) for source in {scan.source for scan in self.scans}}
        self.as_known: set[str] = set()
        """The sources of which a row sees only the events that had arrived."""
        if as_known is None:
            self.as_known.update(source for source in self.readers if plan.source(source).arrived)
        elif as_known:
            self.as_known.update(self.readers)
        self.met: set[Scan] = set()
        """The scans that have found an event of a spine's key, within reach of its times."""

    @property
    def bytes_per_row(self) -> int:
        """Roughly what each spine row costs in memory while it is joined."""
        types = [feature.type for features in self.scans.values() for feature in features.values()]
        types += [output.expr.type for output in self.service.outputs if output.expr.op != "feature"]
        return 32 + sum(9 + 2 * (type_.usual_bytes - 8) for type_ in types)

    def __call__(self, duck: Duck, spine: dict[str, pa.Array], time: str, known: AsKnown | None = None) -> pa.Table:
        """Returns the service's outputs for each row of the spine.

        `known` says when events arrived, and by when they must have. By default that is each row's own time.
        """
        times = raw_values(spine[time], np.int64)
        if known is None:
            known = AsKnown(times, has_horizons=False)
        features: dict[str, pa.Array] = {}
        for scan in self.scans:
            keys = [spine[name] for name in scan.request_columns]
            features |= self._run(duck, scan, keys, times, known if scan.source in self.as_known else None)
        return outputs_of(self.service, spine, time, features)

    def _run(
        self, duck: Duck, scan: Scan, keys: list[pa.Array], times: Ints, known: AsKnown | None
    ) -> dict[str, pa.Array]:
        """Returns one scan's features for requests with these keys and times."""
        wanted = self.scans[scan]
        key_indexes, distinct_keys = number_keys(keys)
        key_count = len(distinct_keys[0])
        results = {name: _Result(feature, key_indexes) for name, feature in wanted.items()}
        if not key_count:
            return {name: result.finish() for name, result in results.items()}

        reader = self.readers[scan.source]
        if known:
            reader = known.checked(reader)
        requests = _Requests(duck, key_indexes, key_count, times)
        features = list(wanted.values())
        # Once versions have their lifetimes, only a caller that gives horizons still reads their arrivals.
        more = known.columns if known and (known.has_horizons or not reader.source.key) else ()
        arriving = Arriving(known.columns, partial(known.arrivals, reader), known.has_horizons) if known else None
        within = needed(features, times)
        buckets = read_buckets(duck, reader, scan.key_columns, distinct_keys, features, within, more, arriving)
        sweep = _Sweep(reader, requests, times, wanted, known)
        for swept in sweep.versions(duck, buckets) if reader.source.key else sweep.events(buckets):
            if swept.sees_an_event:
                self.met.add(scan)
            for name, found in swept.values.items():
                results[name].put(swept.rows, found)
        return {name: result.finish() for name, result in results.items()}


def outputs_of(service: Service, spine: dict[str, pa.Array], time: str, features: dict[str, pa.Array]) -> pa.Table:
    """Returns the service's outputs, computed from a spine and its features."""
    scope = Scope(len(spine[time]), dict(spine), features, spine[time])
    return pa.Table.from_arrays(service_outputs(service, scope), schema=service_schema(service))


def by_inclusiveness(features: Mapping[str, Feature]) -> dict[bool, dict[str, Feature]]:
    """Parts the features that see the request's very instant, under True, from those that do not."""
    parted: dict[bool, dict[str, Feature]] = {}
    for name, feature in features.items():
        parted.setdefault(feature.inclusive, {})[name] = feature
    return parted


def needed(features: list[Feature], times: Ints) -> Range:
    """Returns the events that requests at these times can see."""
    earliest = int(times.min())
    starts = [feature.window.start(earliest) for feature in features if feature.window]
    since = min(starts) if len(starts) == len(features) else None  # A feature with no window sees all of history.
    until = int(times.max())
    if any(feature.inclusive for feature in features):
        until += 1
    return Range(since, until)


class _Requests:
    """The rows of a spine that have a key, sorted by key and time."""

    def __init__(self, duck: Duck, key_indexes: pa.Array, key_count: int, times: Ints) -> None:
        requests = duck.table("requests", {"k": key_indexes, "t": times, "r": np.arange(len(times))})
        in_order = duck.fetch(f"SELECT r FROM {requests} WHERE k IS NOT NULL ORDER BY k, t")
        self._rows = raw_values(whole(in_order["r"]), np.int64)
        self._counts = np.bincount(raw_values(key_indexes.drop_null(), np.int32), minlength=key_count)
        self._starts = np.cumsum(self._counts) - self._counts

    def of_keys(self, keys: Ints) -> tuple[Ints, Ints]:
        """Returns the rows that have these keys, in order, and for each row the index of its key among them."""
        counts = self._counts[keys]
        groups = np.repeat(np.arange(len(keys)), counts)
        rows_of_other_keys = self._starts[keys] - (np.cumsum(counts) - counts)
        return self._rows[np.arange(len(groups)) + rows_of_other_keys[groups]], groups


class _Swept(NamedTuple):
    """Some features' values for some rows of the spine."""

    rows: Ints
    values: dict[str, Values | pa.Array]
    sees_an_event: bool


class _Chain(NamedTuple):
    """Some of a bucket's rows of the spine, with their keys in the bucket, and a reader of some features for them."""

    bucket: Bucket
    rows: Ints
    groups: Ints
    inclusive: bool
    windows: VersionReader


@dataclass(frozen=True)
class _Sweep:
    """Answers one scan's requests from its buckets."""

    reader: SourceReader
    requests: _Requests
    times: Ints
    """The time of every row of the spine."""
    wanted: Mapping[str, Feature]
    known: AsKnown | None

    def events(self, buckets: Iterator[Bucket]) -> Iterator[_Swept]:
        for bucket in buckets:
            rows, groups = self.requests.of_keys(bucket.keys)
            windows = WindowReader(bucket, groups, self.times[rows])
            if not self.known:
                yield _Swept(rows, windows.read_all(self.wanted), True)
                continue
            arrivals = self.known.arrivals(self.reader, bucket.times, bucket.columns)
            for inclusive, features in by_inclusiveness(self.wanted).items():
                horizons = self.known.horizons[rows] + inclusive
                windows.hide_unarrived(arrivals, horizons)
                values = windows.read_all(features)
                self.known.inspect(self.reader, bucket, rows, windows, values)
                yield _Swept(rows, values, bool(arrivals.min() < horizons.max()))

    def versions(self, duck: Duck, buckets: Iterator[Bucket]) -> Iterator[_Swept]:
        parted = by_inclusiveness(self.wanted)
        for bucket, rows, groups, inclusive, windows in duck.one_ahead(self._chains(buckets)):
            if self.known and self.known.has_horizons:
                self.known.inspect_versions(self.reader, bucket, rows, groups, parted[inclusive])
            earliest = raw_values(bucket.columns[SINCE], np.int64).min()
            yield _Swept(rows, windows.read_all(parted[inclusive]), bool(earliest < self.times[rows].max() + inclusive))

    def _chains(self, buckets: Iterator[Bucket]) -> Iterator[_Chain]:
        horizons = self.known.horizons if self.known and self.known.has_horizons else None
        for bucket in buckets:
            all_rows, all_groups = self.requests.of_keys(bucket.keys)
            for chain in [np.arange(len(all_rows))] if horizons is None else chains(all_groups, horizons[all_rows]):
                rows = all_rows[chain]
                groups = all_groups[chain]
                its_horizons = None if horizons is None else horizons[rows]
                for inclusive, features in by_inclusiveness(self.wanted).items():
                    windows = VersionReader(bucket, groups, self.times[rows], features.values(), its_horizons)
                    yield _Chain(bucket, rows, groups, inclusive, windows)


class _Result:
    """One feature's column, filled in as the buckets go by. Until then a row has the value of an empty window.

    A value of a fixed size is kept in its row's slot. Any other is copied into `_arrays`, because its bucket's heap is
    about to go, and the slot has its index there.
    """

    def __init__(self, feature: Feature, key_indexes: pa.Array) -> None:
        self._type = feature.type
        self._arrays: list[pa.Array] = []
        form = form_of(feature)
        if isinstance(form.state, Table):
            self._arrays.append(empty_result(feature))
            slot = 0
            is_known = True
        else:
            slot, is_known = value_of_nothing(form)
        self._slots = np.full(len(key_indexes), slot)
        self._known = known_in(key_indexes) & is_known

    def put(self, rows: Ints, values: Values | pa.Array) -> None:
        if isinstance(values, Values):
            if not self._type.is_blob:
                self._slots[rows] = values.slots
                self._known[rows] = values.known
                return
            values = from_slots(values.slots, values.known, self._type, values.heap)
        self._slots[rows] = sum(map(len, self._arrays)) + np.arange(len(rows))
        self._known[rows] = True
        self._arrays.append(values)

    def finish(self) -> pa.Array:
        if self._arrays:
            return pa.concat_arrays(self._arrays).take(pa.array(self._slots, mask=~self._known))
        return from_slots(self._slots, self._known, self._type)
