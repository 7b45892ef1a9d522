"""Brings online rows up to the log. However many views are involved, lookups see the change in one step."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import Plan, View
from featurectl.errors import ConflictError
from featurectl.offline.catalog import Logs
from featurectl.offline.duck import Duck, connect
from featurectl.offline.log import Log
from featurectl.offline.tiles import KeyedTiles, all_tiles, touched_keys, touched_tiles
from featurectl.online.generations import Advance, Generation, Generations, Head
from featurectl.online.keys import combine, key_values, row_keys
from featurectl.online.rows import RowFormat
from featurectl.online.store import Writes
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
        self, workspace: Workspace, logs: Logs, generations: Generations, plan: Plan, announce: Callable[[str], None]
    ) -> None:
        self._workspace, self._logs, self._generations, self._plan = workspace, logs, generations, plan
        self._announce = announce

    def reach(self, goals: Sequence[Goal]) -> list[Materialized]:
        built: dict[str, tuple[Generation, int]] = {}
        with connect(self._workspace) as duck:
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
        written = 0
        # While the store takes one bucket, another is on its way there and the next is computed.
        with ThreadPoolExecutor(2) as pool:
            pending: deque[Future[None]] = deque()
            for rows in self._packed(view, generation, all_tiles(duck, log, view, until, times.now())):
                if len(pending) == 2:
                    pending.popleft().result()
                pending.append(pool.submit(self._generations.store.write, rows))
                written += len(rows.keys)
            for write in pending:
                write.result()
        return generation, written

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
        for rows in self._packed(view, generation, touched_tiles(duck, log, view, touched, clock)):
            keys += rows.keys
            values += RowFormat(view.name, layout).merge(self._generations.store.read(rows.keys), rows.values, clock)
            if sum(map(len, values)) > _IN_PLACE_BYTES:
                return None
        return Writes(keys, values, layout.expiry)

    def _packed(self, view: View, generation: Generation, tiles: Iterable[KeyedTiles]) -> Iterable[Writes]:
        layout = layout_of(view)
        prefix = self._generations.row_prefix(generation.id)
        # Rows held at a past instant are read with `at`, so the clock never makes them useless.
        expiry = layout.expiry if generation.until is None else None
        for keys, some in tiles:
            stored_keys = row_keys(prefix, combine([key_values(column) for column in keys]))
            yield Writes(stored_keys, RowFormat(view.name, layout).pack(some), expiry)
