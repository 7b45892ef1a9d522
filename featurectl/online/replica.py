"""Collocated views: live replicas of their rows, in this process.

replica = project.replicas.collocate("items")   # Loads it if need be. Lookups then read it too.
follower = replica.follow()
changes = follower.changes()                    # Call it whenever you want to be current.
changes.rows.read(["embedding"], changes.changed)
changes.rows.key_columns(changes.changed)
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from featurectl.compiler import times
from featurectl.compiler.layout import layout_of
from featurectl.compiler.plan import Plan, View
from featurectl.compiler.types import INT_MAX
from featurectl.errors import FeaturectlError, InputError, NotFoundError, StoreError, first_line
from featurectl.kernels.columns import Ints
from featurectl.online import changes
from featurectl.online.generations import Generations
from featurectl.online.held import HeldRows
from featurectl.online.keys import row_keys, stored_keys
from featurectl.online.store import OnlineStore
from featurectl.online.tail import GapError, Tail
from featurectl.settings import Settings
from featurectl.telemetry.collocation import ReplicaMetrics

_POLL_SECONDS, _RETRY_SECONDS, _REFUSED_SECONDS = 0.02, 0.2, 60.0
_ROWS_PER_STEP = 2_000
logger = logging.getLogger("featurectl.collocate")


class Origin(NamedTuple):
    """What replicas copy at this moment."""

    plan: Plan
    namespace: str
    store: OnlineStore


class OverBudgetError(InputError):
    """The collocated views do not fit in the setting `collocate_memory`."""


@dataclass(frozen=True)
class Collocated:
    view: str
    is_live: bool
    """Whether lookups read it. If not, they read the online store."""
    staleness: float
    """It has every write that the online store had this many seconds ago. Before its first load, its own age."""
    rows: int
    bytes: int
    problem: str | None


class Changes(NamedTuple):
    rows: HeldRows
    reloaded: bool
    """If so, `rows` is a new object with new numbers, perhaps of a changed view, and `changed` is all of its rows."""
    changed: Ints
    """New rows, and those in which any feature may have changed, by a write or by a tile leaving its window.

    A decayed feature changes at every instant, which is not reported: see `kernels.finished.drifts`."""
    removed: Ints


class Follower:
    """For one thread at a time. It costs the replica nothing, however rarely it asks."""

    def __init__(self, replica: "Replica") -> None:
        self._replica, self._revision = replica, 0
        self._rows: HeldRows | None = None

    def changes(self, seconds: float = 10) -> Changes:
        """Since the last call; the first is a reload. Quick if there are none. Waits and fails as `Replica.rows`."""
        rows = self._replica.rows(seconds)
        reloaded = rows is not self._rows
        self._revision, changed, removed = rows.changed(0 if reloaded else self._revision)
        self._rows = rows
        return Changes(rows, reloaded, changed, removed[:0] if reloaded else removed)


class _Copy:
    """One load, and the feed that keeps it current."""

    def __init__(self, origin: Origin, view: View) -> None:
        self.origin, self.tail = origin, Tail(Generations(origin.store, origin.namespace), view)
        self.rows, expiry = HeldRows(view), layout_of(view).expiry
        self.looked_at: float | None = None
        """It has every write from before this. None until it is loaded."""
        self._life = expiry and expiry - times.MAX_AHEAD
        self._wanted: dict[bytes, None] = {}

    def is_of(self, origin: Origin, view: View) -> bool:
        mine = self.rows.view
        return origin[1:] == self.origin[1:] and view.version == mine.version and view.keys == mine.keys

    def read(self, keys: list[bytes], check: Callable[[], None]) -> None:
        """Those rows, and all that the feed names. If it fails, the next call still reads them."""
        self._wanted.update(dict.fromkeys(keys))
        self._wanted.update(dict.fromkeys(self.tail.changed()))
        wanted, types = list(self._wanted), [key.type for key in self.rows.view.keys]
        for start in range(0, len(wanted), _ROWS_PER_STEP):
            some = wanted[start : start + _ROWS_PER_STEP]
            self.rows.put(stored_keys(some, types), self.tail.rows(some), self._life)
            check()
        self._wanted = {}

    def expired(self) -> list[bytes]:
        """Redis tells nobody when a row expires, so it is asked how long each has left once that could be soon."""
        rows = self.rows.due(_ROWS_PER_STEP)
        if not len(rows):
            return []
        keys = row_keys(b"", self.rows.keys(rows))
        lives, now = self.tail.lives(keys), times.now()
        self.rows.postpone(rows, np.array([INT_MAX if life is None else now + life for life in lives]))
        return [key for key, life in zip(keys, lives, strict=True) if life == 0]


class Replica:
    """Of whichever view has this name in the applied plan. A thread keeps it current. Safe to share among threads."""

    def __init__(self, name: str, replicas: "Replicas") -> None:
        self.name, self._replicas = name, replicas
        self.metrics = ReplicaMetrics(name)
        self._pid, self._has_begun = 0, False
        self._copy: _Copy | None = None
        self._problem: FeaturectlError | None = None
        self._current_at = self._failed_at = time.monotonic()

    def rows(self, seconds: float | None = 10) -> HeldRows:
        """The rows of the applied plan's view, within the staleness bound, and with this process's own writes.

        While it is loading or behind, this waits. It raises StoreError if that takes longer than `seconds`, and
        at once whatever keeps it from catching up, such as a store that is down.
        """
        began = time.monotonic()
        while True:
            origin = self._replicas.origin()
            if rows := self.live(origin, origin.plan.view(self.name)):
                return rows
            problem = self._problem
            if problem and (self._failed_at > began or isinstance(problem, OverBudgetError)):
                raise type(problem)(problem.message, problem.hint)
            if seconds is not None and time.monotonic() - began > seconds:
                hint = "try again shortly; if it goes on, check the online store and this process's load"
                raise StoreError(f"collocated view `{self.name}` is still catching up", hint)
            self._wake.set()
            time.sleep(0.001)

    def follow(self) -> Follower:
        return Follower(self)

    def live(self, origin: Origin, view: View) -> HeldRows | None:
        """As `rows`, but None instead of any wait."""
        if self._pid != os.getpid():
            self.start()
        copy = self._copy
        if copy is None or (looked_at := copy.looked_at) is None or not copy.is_of(origin, view):
            return None
        is_behind = time.monotonic() - looked_at > self._replicas.settings.collocate_seconds
        return None if is_behind or looked_at <= changes.written_at.get(copy.tail.head_key, 0) else copy.rows

    @property
    def bytes(self) -> int:
        copy = self._copy
        return copy.rows.bytes if copy else 0

    def status(self) -> Collocated:
        origin, copy, problem = self._replicas.origin(), self._copy, self._problem
        is_live = any(self.live(origin, view) for view in origin.plan.views if view.name == self.name)
        staleness, rows = time.monotonic() - self._current_at, copy.rows.count if copy else 0
        return Collocated(self.name, is_live, staleness, rows, self.bytes, problem.message if problem else None)

    def start(self) -> None:
        """Also after `stop`, and after a fork, which copies no thread and may have caught the rows half written."""
        with self._replicas.starting():
            if self._pid != os.getpid():
                self._copy = self._problem = None
                self._stop, self._wake = threading.Event(), threading.Event()
                self._thread = threading.Thread(target=self._run, args=(self._stop,), daemon=True)
                self._thread.start()
                self._pid = os.getpid()

    def stop(self) -> None:
        if self._pid == os.getpid():
            self._stop.set()
            self._wake.set()
            if self._thread is not threading.current_thread():
                self._thread.join(2)
        self._pid, self._copy = 0, None

    def _run(self, stop: threading.Event) -> None:
        wake, refused, retry_at = self._wake, None, 0.0
        while not stop.is_set():
            pause = _POLL_SECONDS
            wake.clear()
            try:
                origin = self._replicas.origin()
                view = origin.plan.view(self.name)
                if refused and time.monotonic() < retry_at and refused == self._generation(origin, view):
                    pause = _RETRY_SECONDS
                else:
                    refused = None
                    try:
                        pause *= not self._step(origin, view, stop)
                    except OverBudgetError:
                        refused, retry_at = self._generation(origin, view), time.monotonic() + _REFUSED_SECONDS
                        raise
            except GapError:
                self._forget(stop)
            except Exception as error:  # Whatever it is, lookups read the store until it has passed
                # A store that is back with its data needs only the changes since.
                if not isinstance(error, StoreError) or (self._copy and self._copy.looked_at is None):
                    self._forget(stop)
                self._fail(error, stop)
                pause = _RETRY_SECONDS
            self.metrics.report(
                time.monotonic() - self._current_at, self._copy.rows.count if self._copy else 0, self.bytes
            )
            wake.wait(pause)

    def _step(self, origin: Origin, view: View, stop: threading.Event) -> bool:
        """Whether there is more to do at once."""

        def check() -> None:
            if stop.is_set():
                raise GapError
            self._replicas.check_budget(self.name)

        copy = self._copy
        if copy is None or not copy.is_of(origin, view):
            self._forget(stop)
            copy = _Copy(origin, view)
            if not isinstance(self._problem, OverBudgetError):
                self._problem = None
            check()
            self._copy, self._has_begun = copy, True
            self.metrics.loads.inc()
            for keys in copy.tail.scan():
                copy.read(keys, check)
        began = time.monotonic()
        copy.read(copy.expired(), check)
        copy.looked_at = self._current_at = began
        self._problem = None
        if copy.rows.size > 2 * copy.rows.count + 10 * _ROWS_PER_STEP:
            raise GapError  # Only a reload frees the numbers of expired rows.
        return copy.rows.refresh(_ROWS_PER_STEP)

    def _generation(self, origin: Origin, view: View) -> object:
        generation = Generations(origin.store, origin.namespace).heads([view])[0].generation
        return generation and generation.id

    def _forget(self, stop: threading.Event) -> None:
        if not stop.is_set():
            self._copy = None

    def _fail(self, error: Exception, stop: threading.Event) -> None:
        if stop.is_set():
            return
        is_known = isinstance(error, FeaturectlError)
        problem = (
            error if isinstance(error, FeaturectlError) else StoreError(first_line(error), "the log has the cause")
        )
        # One that is refused at its first load, or is not applied yet, is no news.
        is_news = self._replicas.is_started(self.name) and not (
            isinstance(error, NotFoundError) and not self._has_begun
        )
        if is_news and (not self._problem or self._problem.message != problem.message):
            text = "view `%s` is read from the online store for now: %s"
            logger.warning(text, self.name, problem.message, exc_info=not is_known)
        self._problem, self._failed_at = problem, time.monotonic()


class Replicas:
    """One project's, in this process. They share one memory budget."""

    def __init__(self, origin: Callable[[], Origin], settings: Settings) -> None:
        self.origin, self.settings = origin, settings
        self.by_name: dict[str, Replica] = {}
        self._loading: set[str] = set()
        self._locks: dict[int, threading.Lock] = {}

    def collocate(self, name: str) -> Replica:
        """The view's replica. The first call for a view waits until it is loaded, and is refused if it does not fit.

        If the store is down or lacks the rows, it returns all the same, and loads them once it can.
        """
        if replica := self.by_name.get(name):
            return replica
        self.origin().plan.view(name)
        self._loading.add(name)
        replica = self.expect(name)
        try:
            replica.rows(None)
        except StoreError:
            pass
        except BaseException:
            self.by_name = {other: one for other, one in self.by_name.items() if other != name}
            replica.stop()
            raise
        finally:
            self._loading.discard(name)
        return replica

    def expect(self, name: str) -> Replica:
        """Without a wait, and for a view that may not be applied yet. It starts when it is first used."""
        with self.starting():
            if name not in self.by_name:
                self.by_name = {**self.by_name, name: Replica(name, self)}
            return self.by_name[name]

    def live(self, origin: Origin, views: Iterable[View]) -> dict[str, HeldRows]:
        """Those of the views that a lookup is to read from their replicas."""
        held = {}
        for view in views:
            if replica := self.by_name.get(view.name):
                if rows := replica.live(origin, view):
                    held[view.name] = rows
                (replica.metrics.lookups if rows else replica.metrics.fallbacks).inc()
        return held

    def is_started(self, name: str) -> bool:
        return name not in self._loading

    def starting(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def check_budget(self, name: str) -> None:
        budget = self.settings.collocate_memory
        if sum(replica.bytes for replica in self.by_name.values()) > budget:
            others = "".join(f", beside `{other}`" for other in self.by_name if other != name)
            raise OverBudgetError(
                f"view `{name}` does not fit in the memory budget for collocated views, "
                f"{budget.human_readable(decimal=True)}{others}",
                "raise the setting `collocate_memory` (FEATURECTL_COLLOCATE_MEMORY), or collocate fewer views",
            )

    def close(self) -> None:
        """Frees their memory. Use loads them again."""
        for replica in self.by_name.values():
            replica.stop()
