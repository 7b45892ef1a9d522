"""Fetches a service's rows from the generations that are right for the time asked, and checks any that are missing.

A row's key has its generation's id in it, which only the head can tell. To need just one round trip, a fetch guesses
that the generations are those that it saw last, reads the heads along with the rows, and reads again if it was wrong.

A fetch that finds all of its rows does not read the key lists, unless `at` is so long ago that rows may have expired.
After a miss, small fetches read the lists in the same round trip as their rows, until `_WARY_READS` in a row have
missed nothing. Any other miss costs a second round trip.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, compress
from typing import NamedTuple

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import View
from featurectl.online.coverage import Coverage
from featurectl.online.generations import Generations
from featurectl.online.heads import Floors, Generation, generation_for, gone_back, has_gone_back, parse_head
from featurectl.online.keys import Key, row_keys, stored_keys
from featurectl.online.stores.base import NEVER, Wanted

_FEW_KEYS = 64
"""For up to this many keys, to ask the key lists costs less than a round trip does."""
_WARY_READS = 100


class _Seen(NamedTuple):
    """The heads as they were last read, and the generation that was chosen for each view."""

    heads: list[bytes]
    chosen: list[Generation]
    coverages: list[Coverage]
    """It stays the same list for as long as the same generations are chosen."""
    floors: Floors
    """The floors that the heads were checked against."""


class Fetcher:
    """Fetches the rows of some views from one store. It is safe to share among threads."""

    def __init__(
        self, generations: Generations, views: Sequence[View], streamed: Collection[str], floors: Callable[[], Floors]
    ) -> None:
        """`streamed` has the names of the views whose sources are streaming."""
        self._streamed = streamed
        self._floors = floors
        self._generations = generations
        self._store = generations.store
        self._views = views
        self._layouts = list(map(layout_of, views))
        self._live_head_keys = list(map(generations.head_key, views))
        self._all_head_keys = [*self._live_head_keys, *map(generations.held_key, views)]
        self._seen = dict.fromkeys((True, False), _Seen([], [], [], {}))
        """What was last seen, by whether the lookup was for now."""
        self._wary_reads = 0
        """How many more small fetches are to ask the key lists along with the rows."""

    def __call__(self, keys: Sequence[Sequence[Key]], at: int | None) -> list[bytes]:
        """Takes each view's keys, and returns all of their rows in one list. A key with no events has an empty row."""
        is_for_now = at is None
        head_keys = self._live_head_keys if is_for_now else self._all_head_keys
        seen = self._seen[is_for_now]
        floors = self._floors()
        asks_lists = self._wary_reads > 0 and sum(map(len, keys)) <= _FEW_KEYS
        while True:
            # 1. Read the heads, and the rows of the generations that were seen last. At first there are none.
            wanted = [
                Wanted(coverage.prefix, row_keys(coverage.prefix, its_keys))
                for coverage, its_keys in zip(seen.coverages, keys, strict=False)
            ]
            if asks_lists or (at is not None and any(coverage.may_need_expired(at) for coverage in seen.coverages)):
                self._wary_reads -= 1
                values, lacking = self._store.read_listed(head_keys, wanted)
            else:
                values = self._store.read_under(head_keys, list(chain.from_iterable(part.keys for part in wanted)))
                lacking = None
            heads = values[: len(head_keys)]
            rows = values[len(head_keys) :]

            # 2. Start again if the heads call for other generations.
            if not is_for_now or heads != seen.heads or floors is not seen.floors:
                guessed = seen
                seen = self._choose(heads, floors, at, guessed)
                self._seen[is_for_now] = seen
                if seen.coverages is not guessed.coverages:
                    continue

            # 3. Fail if the key lists show that an event which counts has been lost.
            if self._store.forgets and not all(rows):
                self._wary_reads = _WARY_READS
                if lacking is None and not self._check_missed(head_keys, seen, wanted, rows, at):
                    asks_lists = True
                    continue
            if lacking is not None:
                self._refuse_lost_events(seen, wanted, rows, lacking, at)
            return rows

    def _choose(self, heads: list[bytes], floors: Floors, at: int | None, last: _Seen) -> _Seen:
        """Chooses each view's generation for `at`. `heads` has every view's live head, and then any held ones."""
        named = list(map(parse_head, heads))
        for view, live in zip(self._views, named, strict=False):
            if has_gone_back(live, floors):
                raise gone_back(view.name, self._store)
        count = len(self._views)
        chosen = [generation_for(view, named[place::count], at, self._store) for place, view in enumerate(self._views)]
        if [generation.id for generation in chosen] == [generation.id for generation in last.chosen]:
            return _Seen(heads, chosen, last.coverages, floors)
        coverages = [
            Coverage(self._generations, layout, generation.id, is_held=generation.until is not None)
            for layout, generation in zip(self._layouts, chosen, strict=True)
        ]
        return _Seen(heads, chosen, coverages, floors)

    def _check_missed(
        self, head_keys: list[bytes], seen: _Seen, wanted: list[Wanted], rows: list[bytes], at: int | None
    ) -> bool:
        """Looks in the key lists for the rows that a read has missed, and raises if one that counts has been lost.

        It returns False if a write has come between, so that everything must be read again.
        """
        missed = []
        start = 0
        for prefix, keys in wanted:
            its_rows = rows[start : start + len(keys)]
            missed.append(Wanted(prefix, [key for key, row in zip(keys, its_rows, strict=True) if not row]))
            start += len(keys)
        values, lacking = self._store.read_listed(head_keys, missed)
        heads = values[: len(head_keys)]
        rows_now = values[len(head_keys) :]
        if any(rows_now) or self._choose(heads, seen.floors, at, seen).coverages is not seen.coverages:
            return False
        self._refuse_lost_events(seen, missed, rows_now, lacking, at)
        return True

    def _refuse_lost_events(
        self, seen: _Seen, wanted: list[Wanted], rows: list[bytes], lacking: list[float], at: int | None
    ) -> None:
        time = times.now() if at is None else at
        start = 0
        for view, coverage, part in zip(self._views, seen.coverages, wanted, strict=True):
            stop = start + len(part.keys)
            its_lacking = coverage.lacking(rows[start:stop], lacking[start:stop])
            newest = max(its_lacking, default=NEVER)
            if newest != NEVER and newest >= coverage.first_needed(time):
                lost = compress(part.keys, map(coverage.is_lost, rows[start:stop], its_lacking))
                keys = stored_keys([key[len(part.prefix) :] for key in lost], [key.type for key in view.keys])
                raise coverage.error(view.name, at, view.name in self._streamed, keys)
            start = stop
