"""The online lookup of one service: one read from the store, then kernels over all the rows at once.

`ServiceLookup.__call__` has the steps in their order. `project/lookups.py` comes before it, and chooses the plan, the
store and the replicas. A lookup of one entity takes a fraction of a millisecond, so each call on its way counts.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, count
from typing import Any

import numpy as np
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.layout import counters, layout_of
from featurectl.compiler.plan import Lookup, Plan, Service, View
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import Ints
from featurectl.kernels.expressions import Scope, service_outputs, service_schema
from featurectl.kernels.fold import TileReader
from featurectl.kernels.tiles import Tiles
from featurectl.online.coverage import hint_for_past, recent_past
from featurectl.online.fetch import Fetcher
from featurectl.online.generations import Generations
from featurectl.online.heads import Floors
from featurectl.online.keys import Key, combine, key_values
from featurectl.online.replica.columns import FeatureReader, Picked
from featurectl.online.replica.key_index import NO_ROW
from featurectl.online.replica.table import ReplicaTable
from featurectl.online.request import KeyColumns, read_request
from featurectl.online.result import EventCounter, LookupResult, ViewRows
from featurectl.online.rows import DamagedRowError, RowFormat, damaged
from featurectl.platform.errors import InputError

_Arrays = dict[str, pa.Array]
_Indexes = list[Ints]
"""For each reading of a view, which of the view's rows each request row wants. It is -1 where the key is null."""
_Found = tuple[list[bytes] | Picked, _Indexes]
"""A view's rows, from the store or from a replica, and who wants which."""


class ServiceLookup:
    """Looks up one service of one plan. It is prepared once, and is safe to share among threads."""

    def __init__(
        self,
        plan: Plan,
        service: Service,
        generations: Generations,
        streamed: Collection[str] = (),
        floors: Callable[[], Floors] = dict,
    ) -> None:
        """`streamed` has the names of the sources that are streaming. `floors` is called before each read."""
        self.service = service
        self.views = plan.views_read_by(service)
        self._plan = plan
        self._store = generations.store
        self._schema = service_schema(service)
        self._request_columns = service.request
        streamed_views = {view.name for view in self.views if plan.source_of(view).name in streamed}
        self._view_lookups = [
            _ViewLookup(view, service, view.name in streamed_views, bool(plan.source_of(view).key))
            for view in self.views
        ]
        self._fetch = Fetcher(generations, self.views, streamed_views, floors)

    def __call__(
        self, request: Any, at: int | None, replicas: Mapping[str, ReplicaTable] | None = None
    ) -> LookupResult:
        """Returns the service's outputs for each row of the request, at the time `at` or else now.

        `replicas` has the tables of the views that are to be read from this process's memory, by the view's name.
        """
        # 1. Convert the request's keys and inputs to their declared types.
        size, keys, inputs = read_request(request, self.service, self._request_columns, for_replicas=bool(replicas))

        # 2. Get each view's rows, from its replica or else from the store.
        clock, found = self._read_rows(keys, at, replicas or {})
        if replicas and not self._can_replicas_answer(found, at):
            clock, found = self._read_rows(keys, at, {})
        time = clock if at is None else at

        # 3. Turn each view's rows into its features at that time.
        features: _Arrays = {}
        view_rows = []
        for view_lookup, (rows, indexes) in zip(self._view_lookups, found, strict=True):
            its_features, its_rows = view_lookup.features(keys, rows, indexes, at, time)
            features |= its_features
            view_rows.append(its_rows)

        # 4. Compute the service's outputs from the features and the inputs.
        outputs = service_outputs(self.service, Scope(size, dict(inputs), features, time))
        return LookupResult(self._plan, self.service, self._schema, size, outputs, time, clock, view_rows, keys, inputs)

    def _read_rows(
        self, keys: KeyColumns, at: int | None, replicas: Mapping[str, ReplicaTable]
    ) -> tuple[int, list[_Found]]:
        """Returns the time on the clock once the rows had been read, and each view's rows."""
        store_keys: list[list[Key]] = []
        row_numbers: dict[_ViewLookup, Ints] = {}
        all_indexes = []
        for view_lookup in self._view_lookups:
            if view_lookup.view.name in replicas:
                row_numbers[view_lookup], indexes = view_lookup.row_numbers(keys, replicas[view_lookup.view.name])
                store_keys.append([])
            else:
                distinct, indexes = view_lookup.distinct_keys(keys)
                store_keys.append(distinct)
            all_indexes.append(indexes)

        is_all_collocated = bool(row_numbers) and len(row_numbers) == len(store_keys)
        fetched = [] if is_all_collocated else self._fetch(store_keys, at)
        # The clock is read after the fetch, so that no row can have been pruned against a later clock than this one.
        if row_numbers:
            clock, picked = _pick(replicas, row_numbers, at)
        else:
            clock = times.now()
            picked = {}

        found: list[_Found] = []
        start = 0
        for view_lookup, its_keys, indexes in zip(self._view_lookups, store_keys, all_indexes, strict=True):
            stop = start + len(its_keys)
            rows = picked[view_lookup] if view_lookup in picked else fetched[start:stop]
            found.append((rows, indexes))
            start = stop
        return clock, found

    def _can_replicas_answer(self, found: list[_Found], at: int | None) -> bool:
        """Returns whether the rows that came from replicas are sound, and right for `at`.

        A replica has only the live rows. The store also has any held ones, knows which have expired, and may have a
        damaged row mended already.
        """
        for view_lookup, (rows, _) in zip(self._view_lookups, found, strict=True):
            if not isinstance(rows, Picked):
                continue
            if rows.has_damage:
                return False
            if at is None:
                continue
            view = view_lookup.view
            if rows.newest.max(initial=INT_MIN) >= at + view.inclusive:
                return False
            may_need_expired = view_lookup.has_expiry and self._store.forgets and at < recent_past()
            # Only a stream's writer begins an expired row again without its older tiles.
            if may_need_expired and (self._plan.source_of(view).origin.is_streamed or INT_MIN in rows.newest):
                return False
        return True


@dataclass(frozen=True)
class _Reading:
    """One use of a view by a service, under the view's name or an alias."""

    name: str
    key_columns: tuple[str, ...]
    features: tuple[str, ...]
    qualified_names: list[str]
    """What the service's expressions call the features."""
    reader: TileReader


class _ViewLookup:
    """All of a service's readings of one view, which share their rows."""

    def __init__(self, view: View, service: Service, is_streamed: bool, is_keyed: bool) -> None:
        layout = layout_of(view)
        self.view = view
        self.has_expiry = layout.expiry is not None
        self._is_streamed = is_streamed
        self._newest_noun = "a change" if is_keyed else "an event"
        """What a row's newest time is the time of."""
        self._format = RowFormat(view.name, layout)
        self._format.unpack([])  # This compiles the kernels, so that no request waits for that.

        def reading_of(lookup: Lookup) -> _Reading:
            qualified_names = [f"{lookup.name}.{name}" for name in lookup.features]
            reader = TileReader(layout, [view.feature(name) for name in lookup.features])
            return _Reading(lookup.name, lookup.columns, lookup.features, qualified_names, reader)

        self._readings = [reading_of(lookup) for lookup in service.lookups if lookup.view == view.name]
        self._reading_names = [reading.name for reading in self._readings]
        view_counters = counters(view)
        with_counters = replace(view, features=view.features + view_counters)
        self._counter_names = [counter.name for counter in view_counters]
        self._counter_reader = TileReader(layout_of(with_counters), view_counters)

    @cached_property
    def replica_reader(self) -> FeatureReader:
        """The reader of all that the service needs from this view's replica."""
        names = [name for reading in self._readings for name in reading.features]
        return FeatureReader(self.view, [*names, *self._counter_names])

    def distinct_keys(self, keys: KeyColumns) -> tuple[list[Key], _Indexes]:
        """Returns the keys to fetch from the store, and who wants which."""
        asked = [combine([key_values(keys[name]) for name in reading.key_columns]) for reading in self._readings]
        distinct = dict.fromkeys(chain.from_iterable(asked))
        distinct.pop(None, None)
        if len(asked) == 1 and len(distinct) == len(asked[0]):
            return asked[0], [np.arange(len(distinct))]
        index_of = dict(zip((None, *distinct), count(-1)))
        indexes = [np.fromiter(map(index_of.__getitem__, its_keys), np.int64, len(its_keys)) for its_keys in asked]
        return list(distinct), indexes

    def row_numbers(self, keys: KeyColumns, table: ReplicaTable) -> tuple[Ints, _Indexes]:
        """Returns the numbers of the rows to pick from a replica's table, and who wants which."""
        if len(self._readings) == 1 and len(self._readings[0].key_columns) == 1:
            column = keys[self._readings[0].key_columns[0]]
            # A list with a null in it has become an array.
            if isinstance(column, list) or not column.null_count:
                numbers = table.numbers(column)
                ordered = np.sort(numbers[numbers != NO_ROW])
                repeats = np.count_nonzero(ordered[1:] == ordered[:-1])
                if 2 * repeats <= len(numbers):  # A few repeats cost less to read again than to leave out.
                    return numbers, [np.arange(len(numbers))]
        distinct, indexes = self.distinct_keys(keys)
        return table.numbers(distinct), indexes

    def features(
        self, keys: KeyColumns, rows: list[bytes] | Picked, indexes: _Indexes, at: int | None, time: int
    ) -> tuple[_Arrays, ViewRows]:
        """Returns the features at `time` by their qualified names, and what the result keeps of the rows."""
        try:
            unpacked = rows if isinstance(rows, Picked) else self._format.unpack(rows)
            if at is not None and len(unpacked.newest):
                self._refuse_later_events(keys, unpacked.newest, indexes, at)
            if isinstance(unpacked, Picked):
                features, count_events = self._from_replica(unpacked, indexes)
            else:
                features, count_events = self._from_tiles(unpacked, indexes, time)
        except DamagedRowError:
            raise damaged(self.view.name, self._damaged_keys(keys, rows)) from None
        by_reading = dict(zip(self._reading_names, indexes, strict=True))
        return features, ViewRows(self.view.name, unpacked.newest, by_reading, count_events)

    def _damaged_keys(self, keys: KeyColumns, rows: list[bytes] | Picked) -> list[Key]:
        """Returns the keys whose rows are damaged. If the damage shows only in a value, it returns all of them."""
        distinct, _ = self.distinct_keys(keys)
        if isinstance(rows, Picked):
            return distinct
        return list(compress(distinct, self._format.damaged(rows))) or distinct

    def _from_tiles(self, tiles: Tiles, indexes: _Indexes, time: int) -> tuple[_Arrays, EventCounter]:
        features: _Arrays = {}
        for reading, its_indexes in zip(self._readings, indexes, strict=True):
            try:
                arrays = reading.reader.read(tiles, its_indexes, time)
            except ValueError:  # A string that is not UTF-8, or a vector of the wrong size.
                raise damaged(self.view.name) from None
            features.update(zip(reading.qualified_names, arrays, strict=True))

        def count_events(wanted: Ints) -> _Arrays:
            return dict(zip(self._counter_names, self._counter_reader.read(tiles, wanted, time), strict=True))

        return features, count_events

    def _from_replica(self, picked: Picked, indexes: _Indexes) -> tuple[_Arrays, EventCounter]:
        of_picked = self.replica_reader.read(picked)
        features: _Arrays = {}
        for reading, its_indexes in zip(self._readings, indexes, strict=True):
            arrays = [of_picked[name] for name in reading.features]
            is_in_request_order = len(indexes) == 1 and len(its_indexes) == len(picked.newest)
            if arrays and not is_in_request_order:
                arrays = pa.record_batch(arrays, reading.qualified_names).take(_with_nulls(its_indexes)).columns
            features.update(zip(reading.qualified_names, arrays, strict=True))

        def count_events(wanted: Ints) -> _Arrays:
            return {name: of_picked[name].take(_with_nulls(wanted)) for name in self._counter_names}

        return features, count_events

    def _refuse_later_events(self, keys: KeyColumns, newest_of_rows: Ints, indexes: _Indexes, at: int) -> None:
        """Raises if a wanted row has an event that is too late for `at`, which its tiles cannot leave out."""
        for reading, its_indexes in zip(self._readings, indexes, strict=True):
            newest = np.where(its_indexes < 0, INT_MIN, newest_of_rows[its_indexes])
            row = int(newest.argmax())
            if newest[row] > times.LATEST:
                raise damaged(self.view.name)
            if newest[row] >= at + self.view.inclusive:
                key = ", ".join(f"{name}={key_values(keys[name])[row]!r}" for name in reading.key_columns)
                raise InputError(
                    f"view `{self.view.name}` cannot be looked up at {times.format_time(at)}: "
                    f"the row for {key} already holds {self._newest_noun} at {times.format_time(int(newest[row]))}",
                    hint_for_past(at, self._is_streamed),
                )


def _pick(
    replicas: Mapping[str, ReplicaTable], row_numbers: Mapping[_ViewLookup, Ints], at: int | None
) -> tuple[int, dict[_ViewLookup, Picked]]:
    """Returns the time on the clock, and those rows of the replicas as they were then."""
    with ExitStack() as locks:
        # Every lookup takes the locks in the same order, so that no two can wait for each other.
        for name in sorted(view_lookup.view.name for view_lookup in row_numbers):
            locks.enter_context(replicas[name].lock)
        clock = times.now()
        time = clock if at is None else at
        picked = {}
        for view_lookup, numbers in row_numbers.items():
            picked[view_lookup] = replicas[view_lookup.view.name].pick(numbers, view_lookup.replica_reader, time)
        return clock, picked


def _with_nulls(indexes: Ints) -> pa.Array:
    """Returns the indexes for Arrow's `take`, which gives a null for a null index."""
    return pa.array(indexes, mask=indexes < 0)
