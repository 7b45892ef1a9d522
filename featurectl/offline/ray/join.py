"""The point-in-time join on Ray: deal the spine and the events by key, sweep each bucket, and put the rows back.

1. The driver checks the spine, and puts it in Ray's object store one slice at a time.
2. `read_events`, a task for each group of a source's files, and `deal_requests`, a task for each slice, deal rows into
   buckets by a hash of the key. A source is read once for each different set of keys that the service looks it up by.
   The versions of a keyed source first meet by their rows, as `versions` describes.
3. `sweep`, a task for each bucket or each span of one, runs the local engine's kernels.
4. `gather`, a task for each slice, restores the order, computes the service's expressions, and finishes the slice.

A result that goes to a file is encoded there and written by `output`, so it never passes through the driver. One that
is returned as a frame does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from featurectl.compiler.plan import Feature, Service
from featurectl.compiler.types import INT_MIN
from featurectl.eventlog.reader import ARRIVED
from featurectl.kernels.columns import Bytes, Ints, arrow_type, from_slots, raw_values, whole
from featurectl.kernels.events import Bucket
from featurectl.kernels.partial_state import PartialState, PartialStateReader, states_after
from featurectl.kernels.versions import VersionReader
from featurectl.kernels.windows import Values, WindowReader
from featurectl.offline.join import AsKnown, Join, Scan, by_inclusiveness, needed, outputs_of
from featurectl.offline.ray import shuffle
from featurectl.offline.ray.session import Ref, put, start
from featurectl.offline.ray.shuffle import TIE, Dealer, Events, Share, Sorted, ints, packed, unpacked
from featurectl.offline.ray.versions import Versions, in_time_order, still_needed
from featurectl.offline.spines import Slice
from featurectl.platform.errors import InputError
from featurectl.platform.settings import Settings

# A request's tie is this plus its row, so it comes before every event that has its time.
_FIRST_TIE = INT_MIN // 2
# As-known rows each see their own events, so a span has no state to hand on, and a bucket of events is never cut. It
# may take one part in this many of the setting `memory`.
_AS_KNOWN_SHARE = 8
Finish = Callable[[pa.Table, pa.Table, pa.Table], list[Any]]
"""Makes a slice's results from its own columns, its typed ones, and the service's outputs."""


class _StoredSlice(NamedTuple):
    first_row: int
    own: Ref
    typed: Ref


class Spine:
    """A spine in Ray's object store, which spills to disk. The driver has one slice in memory at a time."""

    def __init__(self, slices: Iterable[Slice], time: str, most_rows: int) -> None:
        self.time = time
        self.rows = 0
        self.slices: list[_StoredSlice] = []
        self.extremes: list[int] = []
        """The first and the last time of each slice that was given."""
        for piece in slices:
            typed = pa.table(piece.typed)
            for first in range(0, typed.num_rows, most_rows):
                self._store(piece.own.slice(first, most_rows), typed.slice(first, most_rows))
            if typed.num_rows:
                times = ints(typed, time)
                self.extremes += [int(times.min()), int(times.max())]
            elif not self.slices:  # Even an empty spine has a slice, which gives the result its columns.
                self._store(piece.own, typed)

    def _store(self, own: pa.Table, typed: pa.Table) -> None:
        self.slices.append(_StoredSlice(self.rows, put(packed([own])), put(packed([typed]))))
        self.rows += typed.num_rows


def rows_per_slice(join: Join, settings: Settings) -> int:
    """Returns how many rows of a spine one task can take, with their features."""
    return max(1, shuffle.task_bytes(settings) // join.bytes_per_row)


def join_on_ray(join: Join, spine: Spine, settings: Settings, finish: Finish, results: int) -> list[list[Ref]]:
    """Starts the join. Returns, for each slice of the spine, that many results of `finish`, which runs on Ray too."""
    sweeps: list[list[Ref]] = []
    features: dict[str, Feature] = {}
    for scan, of_scan in join.scans.items():
        features |= of_scan
        if spine.rows:
            # The two kinds of view differ on which side of a cut a request falls.
            for wanted in by_inclusiveness(of_scan).values():
                sweeps += _start_sweeps(join, scan, wanted, spine, settings)
    job = _Gather(join.service, spine.time, features, finish)
    finished = []
    for index, piece in enumerate(spine.slices):
        answers = [sweep[index] for sweep in sweeps]
        finished.append(start(_gather, results, job, piece.first_row, piece.own, piece.typed, *answers))
    return finished


def _start_sweeps(
    join: Join, scan: Scan, wanted: Mapping[str, Feature], spine: Spine, settings: Settings
) -> Iterator[list[Ref]]:
    """Deals one scan's events and requests. Yields, for each sweep that it starts, its answers for each slice."""
    features = list(wanted.values())
    inclusive = features[0].inclusive
    as_known = scan.source in join.as_known
    extremes = np.array(spine.extremes)
    reader = join.readers[scan.source]
    if as_known:
        reader = AsKnown(extremes).checked(reader)
    within = needed(features, extremes)
    events: Events
    if reader.source.key:
        events = Versions(reader, scan.key_columns, features, within, as_known=as_known, by_first_sight=True)
        sweep: Callable[..., list[Any]] = _sweep_versions
    else:
        events = Events(reader, scan.key_columns, features, within, AsKnown.columns if as_known else ())
        sweep = _sweep
    dealer = Dealer.sized(events.total_bytes + spine.rows * join.bytes_per_row, settings)
    dealt_events = events.deal(dealer, settings)
    asking = _Asking(scan.request_columns, spine.time, inclusive, dealer, join.bytes_per_row)
    dealt_requests = [
        start(_deal_requests, dealer.results, asking, piece.first_row, piece.typed) for piece in spine.slices
    ]

    job = _Sweep(wanted, events.none(), np.array([piece.first_row for piece in spine.slices]), inclusive, as_known)
    for share in shuffle.shares(dealt_events, dealt_requests):
        _, requests = share.sides
        if not requests:
            continue
        can_cut = reader.source.key or not as_known
        spans = share.spans(dealer.task_bytes) if can_cut else [_uncut(share, scan, settings)]
        state = None
        for number, (event_pieces, request_pieces) in enumerate(spans, 1):
            goes_on = number < len(spans)
            arguments = (job, state, goes_on, len(event_pieces), *event_pieces, *request_pieces)
            state, *answers = start(sweep, 1 + len(spine.slices), *arguments)
            yield answers


def _uncut(share: Share, scan: Scan, settings: Settings) -> list[list[Ref]]:
    """Returns a bucket as one span, or raises an InputError if that is too much for one task."""
    if share.size > settings.memory // _AS_KNOWN_SHARE:
        raise InputError(
            f"a key of `{scan.source}` has too many events for an as-known join, which cannot split it between tasks",
            f"set `memory` to at least {_AS_KNOWN_SHARE * share.size / 1e9 + 0.05:.1f}GB",
        )
    return share.sides


@dataclass(frozen=True)
class _Asking:
    """What all of one scan's `deal_requests` tasks share."""

    key_columns: Sequence[str]
    time: str
    inclusive: bool
    dealer: Dealer
    answer_bytes: int


def _deal_requests(job: _Asking, first_row: int, piece: Bytes) -> list[Any]:
    """The task that deals one slice of the spine. A row with a null key is left out, and so gets null features."""
    typed = unpacked(piece)
    keys = [whole(typed[name]) for name in job.key_columns]
    # An inclusive request is dealt a microsecond late, which puts it after the events of its own instant.
    times = ints(typed, job.time) + job.inclusive
    ties = _FIRST_TIE + first_row + np.arange(len(typed))
    return job.dealer.deal([shuffle.keyed(keys, times, ties).drop_null()], job.answer_bytes)


@dataclass(frozen=True)
class _Sweep:
    """What all of one scan's `sweep` tasks share."""

    wanted: Mapping[str, Feature]
    no_events: pa.Table
    slice_starts: Ints
    inclusive: bool
    as_known: bool


class _SoFar(NamedTuple):
    """What a bucket's spans so far hand to the next: their keys, and each feature's partial state for those keys."""

    keys: list[pa.Array]
    states: dict[Feature, PartialState]


def _sweep(job: _Sweep, earlier: _SoFar | None, goes_on: bool, event_pieces: int, *pieces: Bytes | None) -> list[Any]:
    """The task that sweeps one span of a bucket. Its `pieces` are that many of events, and then those of requests.

    Returns what the next span needs, or None unless the bucket `goes_on`, and then the answers for each slice.
    """
    # A side with no rows still needs its key columns.
    events = unpacked(*pieces[:event_pieces]) or job.no_events
    requests = unpacked(*pieces[event_pieces:]) or job.no_events
    keys, (by_event, by_request) = shuffle.sort_together(earlier.keys if earlier else [], events, requests)
    bucket = shuffle.bucket_of(events, by_event)

    answers: list[Bytes | None] = [None] * len(job.slice_starts)
    if requests.num_rows:
        groups, times = _asked(job, bucket, by_request)
        windows = WindowReader(bucket, groups, times)
        if earlier:
            windows = PartialStateReader(bucket, groups, times, earlier.states)
        if job.as_known:
            windows.hide_unarrived(raw_values(bucket.columns[ARRIVED], np.int64), by_request.times)
        answers = _answers(job, windows, requests, by_request)

    so_far = None
    if goes_on:
        states = earlier.states if earlier else {feature: PartialState.of(feature) for feature in job.wanted.values()}
        so_far = _SoFar(keys, dict(states_after(states, bucket)))
    return [so_far, *answers]


def _sweep_versions(
    job: _Sweep, earlier: Bytes | None, goes_on: bool, event_pieces: int, *pieces: Bytes | None
) -> list[Any]:
    """The task that does for versions what `_sweep` does for events.

    A version cannot be taken out of a partial state, so a span hands on the versions themselves that still count.
    """
    versions = unpacked(earlier, *pieces[:event_pieces]) or job.no_events
    requests = unpacked(*pieces[event_pieces:])
    features = list(job.wanted.values())
    answers: list[Bytes | None] = [None] * len(job.slice_starts)
    if requests.num_rows:
        _, (by_version, by_request) = shuffle.sort_together([], in_time_order(versions), requests)
        bucket = shuffle.bucket_of(versions, by_version)
        windows = VersionReader(bucket, *_asked(job, bucket, by_request), features)
        answers = _answers(job, windows, requests, by_request)
    return [packed([still_needed(versions, features)]) if goes_on else None, *answers]


def _asked(job: _Sweep, bucket: Bucket, by: Sorted) -> tuple[Ints, Ints]:
    """Returns each request's key in the bucket, and its time."""
    return np.repeat(bucket.keys, np.diff(by.bounds)), by.times - job.inclusive


def _answers(job: _Sweep, windows: WindowReader, requests: pa.Table, by: Sorted) -> list[Bytes | None]:
    """Returns, for each slice of the spine, each of its requests' row, under `TIE`, and features."""
    rows = ints(requests, TIE)[by.order] - _FIRST_TIE
    columns = {name: _as_array(found, job.wanted[name]) for name, found in windows.read_all(job.wanted).items()}
    slices = np.searchsorted(job.slice_starts, rows, "right") - 1
    return list(map(packed, shuffle.parted(pa.table({TIE: rows} | columns), slices, len(job.slice_starts))))


def _as_array(found: Values | pa.Array, feature: Feature) -> pa.Array:
    if isinstance(found, Values):
        return from_slots(found.slots, found.known, feature.type, found.heap)
    return found


@dataclass(frozen=True)
class _Gather:
    """What all the `gather` tasks share."""

    service: Service
    time: str
    features: Mapping[str, Feature]
    finish: Finish


def _gather(job: _Gather, first_row: int, own: Bytes, piece: Bytes, *answers: Bytes | None) -> list[Any]:
    """The task that puts one slice's answers in the order of its rows, and finishes the slice."""
    typed = unpacked(piece)
    by_scan: dict[tuple[str, ...], list[pa.Table]] = {}
    for answer in answers:
        if answer is not None:
            table = unpacked(answer)
            by_scan.setdefault(tuple(table.column_names), []).append(table)

    features: dict[str, pa.Array] = {}
    for tables in by_scan.values():
        features |= _in_spine_order(pa.concat_tables(tables), first_row, len(typed))
    for name, feature in job.features.items():
        if name not in features:
            features[name] = pa.nulls(len(typed), arrow_type(feature.type))

    spine = {name: whole(typed[name]) for name in typed.column_names}
    return job.finish(unpacked(own), typed, outputs_of(job.service, spine, job.time, features))


def _in_spine_order(answers: pa.Table, first_row: int, rows: int) -> dict[str, pa.Array]:
    """Returns each feature of the answers for all of a slice's rows. It is null in a row that has no answer."""
    places = np.full(rows, -1)
    places[ints(answers, TIE) - first_row] = np.arange(len(answers))
    order = pa.array(places, mask=places < 0)
    return {name: whole(answers[name]).take(order) for name in answers.column_names if name != TIE}
