"""Brings online rows up to the log. However many views are involved, lookups see the change in one step."""

import socket
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import Plan, View
from featurectl.errors import ConflictError
from featurectl.offline.catalog import Logs
from featurectl.offline.duck import Duck, connect
from featurectl.offline.log import Log
from featurectl.offline.ray.session import is_ray, session
from featurectl.offline.ray.tiles import tiles_on_ray
from featurectl.offline.tiles import KeyedTiles, all_tiles, touched_keys, touched_tiles
from featurectl.online.changes import Bell
from featurectl.online.generations import Advance, Generation, Generations, Head
from featurectl.online.keys import combine, key_values, row_keys
from featurectl.online.rows import RowFormat
from featurectl.online.store import Writes, open_store, store_urls
from featurectl.settings import Settings
from featurectl.workspace import Workspace

_ATTEMPTS = 10
# Rows that change in place are written in one atomic step, which holds up the store. Beyond this much, a new
# generation is built beside the old instead.
_IN_PLACE_ROWS = 50_000
_IN_PLACE_BYTES = 64 << 20


@dataclass(frozen=True)
class Materialized:
    view: str
    rows: int
    """How many rows were written."""
    rebuilt: bool
    until: int | None


@dataclass(frozen=True)
class Goal:
    view: View
    until: int | None = None
    rebuild: bool = False


class Materializer:
    """Callers hold the workspace's `online` lock."""

    def __init__(
        self,
        workspace: Workspace,
        logs: Logs,
        generations: Generations,
        plan: Plan,
        announce: Callable[[str], None],
        engine: str = "local",
    ) -> None:
        """`engine` builds new generations. Rows that change in place are few, and are always made here."""
        self._workspace, self._logs, self._generations, self._plan = workspace, logs, generations, plan
        self._announce, self._on_ray = announce, is_ray(engine)

    def reach(self, goals: Sequence[Goal]) -> list[Materialized]:
        built: dict[str, tuple[Generation, int]] = {}
        with connect(self._workspace) as duck, ExitStack() as self._ray:
            for _ in range(_ATTEMPTS):
                # Heads first: a log that is opened after them cannot be behind them.
                heads = self._generations.heads([goal.view for goal in goals])
                logs = {name: self._logs.open(self._plan.source(name)) for name in {goal.view.source for goal in goals}}
                steps = [
                    self._step(duck, logs[goal.view.source], goal, head, built)
                    for goal, head in zip(goals, heads, strict=True)
                ]
                moves = [advance for advance, _ in steps if advance.generation != advance.head.generation]
                if not moves or self._generations.advance(moves):
                    Bell(self._workspace.root).ring()
                    return [report for _, report in steps]
                enrolled = self._generations.enrolled()
                built = {name: build for name, build in built.items() if build[0].id in enrolled}
                goals = [
                    replace(goal, rebuild=True) if advance.generation.id not in enrolled else goal
                    for goal, (advance, _) in zip(goals, steps, strict=True)
                ]
        raise ConflictError("other writers kept changing the online store", "run `featurectl materialize`")

    def _step(
        self, duck: Duck, log: Log, goal: Goal, head: Head, built: dict[str, tuple[Generation, int]]
    ) -> tuple[Advance, Materialized]:
        view = goal.view
        base, written = built.get(view.name) or (None if goal.rebuild else head.generation, 0)
        rows = None
        if base and log.grew_from(base.mark) and base.until == goal.until:
            rows = self._catch_up(duck, log, view, base)
        if base is None or rows is None:
            base, written = built[view.name] = self._build(duck, log, view, goal.until)
            rows = Writes([], [])
        report = Materialized(view.name, written + len(rows.keys), view.name in built, goal.until)
        return Advance(head, replace(base, mark=log.mark, position=log.end), rows), report

    def _build(self, duck: Duck, log: Log, view: View, until: int | None) -> tuple[Generation, int]:
        self._announce(view.name)
        generation = Generation(self._generations.begin(view), log.mark, log.end, until)
        packer = self._packer(view, generation)
        if self._on_ray:
            return generation, self._build_on_ray(log, packer, until)
        written = 0
        # While the store takes one bucket, another is on its way there and the next is computed.
        with ThreadPoolExecutor(2) as pool:
            pending: deque[Future[None]] = deque()
            for rows in map(packer, all_tiles(duck, log, view, until, times.now())):
                if len(pending) == 2:
                    pending.popleft().result()
                pending.append(pool.submit(self._generations.write, rows))
                written += len(rows.keys)
            for write in pending:
                write.result()
        return generation, written

    def _build_on_ray(self, log: Log, packer: "_Packer", until: int | None) -> int:
        settings, written = self._workspace.settings, 0
        finish = partial(_write_from_task, packer, settings, socket.gethostname())
        self._ray.enter_context(session(settings))  # Started only if a view needs it, and then kept for the rest.
        with closing(tiles_on_ray(log, packer.view, until, times.now(), settings, finish)) as results:
            for count, unwritten in results:
                written += count
                for name, rows in unwritten.items():
                    self._generations.each[name].write(rows)
        return written

    def _catch_up(self, duck: Duck, log: Log, view: View, generation: Generation) -> Writes | None:
        """The rows that change, merged with those in the store. None if a new generation is the better way."""
        if generation.position == log.end:
            return Writes([], [])
        touched = touched_keys(duck, log, view, generation.position, _IN_PLACE_ROWS + 1)
        if generation.until is not None or touched.num_rows > _IN_PLACE_ROWS:
            return None
        clock, layout = times.now(), layout_of(view)
        keys: list[bytes] = []
        values: list[bytes] = []
        for rows in map(self._packer(view, generation), touched_tiles(duck, log, view, touched, clock)):
            keys += rows.keys
            values += RowFormat(view.name, layout).merge(self._generations.store.read(rows.keys), rows.values, clock)
            if sum(map(len, values)) > _IN_PLACE_BYTES:
                return None
        return Writes(keys, values, layout.expiry)

    def _packer(self, view: View, generation: Generation) -> "_Packer":
        # Rows held at a past instant are read with `at`, so the clock never makes them useless.
        expiry = layout_of(view).expiry if generation.until is None else None
        return _Packer(view, self._generations.row_prefix(generation.id), expiry)


class _Packer:
    def __init__(self, view: View, prefix: bytes, expiry: int | None) -> None:
        self.view, self._layout, self._prefix, self._expiry = view, layout_of(view), prefix, expiry

    def __call__(self, keyed: KeyedTiles) -> Writes:
        keys, tiles = keyed
        stored_keys = row_keys(self._prefix, combine([key_values(column) for column in keys]))
        return Writes(stored_keys, RowFormat(self.view.name, self._layout).pack(tiles), self._expiry)


def _write_from_task(
    packer: _Packer, settings: Settings, driver: str, keyed: KeyedTiles
) -> tuple[int, dict[str, Writes]]:
    """How many rows there are, and the rows themselves for each store that only the driver can reach."""
    rows, unwritten = packer(keyed), {}
    for name, url in store_urls(settings).items():
        host = urlsplit(url).hostname or "localhost"
        is_loopback = host in ("localhost", "::1") or host.startswith("127.")
        if url.startswith("sqlite:") or (is_loopback and socket.gethostname() != driver):
            unwritten[name] = rows
        else:
            with closing(open_store(settings, Path(), url=url)) as store:
                store.write(rows)
    return len(rows.keys), unwritten
