"""The indexes that one process has loaded. Each follows the replica of its view."""

import logging
import threading
import time
from contextlib import suppress

import numpy as np

from featurectl.compiler.plan import Index
from featurectl.kernels.columns import Ints, known_in, matrix_of
from featurectl.online.replica.key_index import NO_ROW
from featurectl.online.replica.table import ReplicaTable
from featurectl.online.replica.view import Follower
from featurectl.online.rows import DamagedRowError
from featurectl.platform.errors import ConflictError, DeadlineError, FeaturectlError, StoreError
from featurectl.project import Project
from featurectl.retrieval.neighbours import Neighbours

_MOST_SECONDS = 600
logger = logging.getLogger("featurectl.retrieval")


def neighbours_of(index: Index, rows: ReplicaTable, numbers: Ints, at: int | None) -> Neighbours:
    """Returns the vectors of the numbered rows, as they are now or at a given time.

    Those of a given time are searched only once, and so get no inverted lists.
    """
    sizes = {feature.name: feature.type.size for feature in rows.view.features}
    if not sizes.get(index.feature):
        raise ConflictError(f"an `apply` has just changed index `{index.name}`", "try again")
    neighbours = Neighbours(sizes[index.feature], index.metric, listed=at is None)
    _copy_vectors(index, rows, numbers, at, neighbours)
    return neighbours


def _copy_vectors(index: Index, rows: ReplicaTable, numbers: Ints, at: int | None, into: Neighbours) -> None:
    """Copies these rows' vectors. A damaged row counts as having none, until it has been made again."""
    while len(numbers):
        readable = np.where(np.isin(numbers, rows.damaged()), NO_ROW, numbers)
        try:
            vectors = rows.read([index.feature], readable, at)[index.feature]
        except DamagedRowError as error:
            if error.keys:  # The replica has only just found them.
                continue
            raise
        into.put(numbers, matrix_of(vectors), known_in(vectors))
        return


class _FollowedIndex:
    """One index, which takes in its replica's changes before each search."""

    def __init__(self, index: Index, follower: Follower) -> None:
        self._index = index
        self._follower = follower
        self._lock = threading.Lock()
        self._neighbours: Neighbours | None = None

    def current(self, seconds: float) -> tuple[ReplicaTable, Neighbours]:
        if not self._lock.acquire(timeout=seconds):
            raise StoreError(f"index `{self._index.name}` is still loading", "try again shortly")
        try:
            rows, reloaded, changed, removed = self._follower.changes(seconds)
            neighbours = None if reloaded else self._neighbours
            # If this is interrupted the changes are lost, so the next call starts from nothing.
            self._neighbours = None
            if neighbours is None:
                neighbours = neighbours_of(self._index, rows, rows.present(), None)
            else:
                _copy_vectors(self._index, rows, np.concatenate([changed, removed]), None, neighbours)
            self._neighbours = neighbours
            return rows, neighbours
        finally:
            self._lock.release()


class Indexes:
    """Loads each index on first use, and forgets those that leave the plan. It is safe to share among threads."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._followed: dict[Index, _FollowedIndex] = {}

    def current(self, index: Index, deadline: float) -> tuple[ReplicaTable, Neighbours]:
        """Returns the indexed view's rows and their vectors, waiting for the replica until the deadline at most.

        The vectors have every change that the replica has, and lack those that have expired.
        """
        followed = self._followed.get(index)
        if not followed:
            self._forget_unused()
            follower = self._project.replicas.expect(index.view).follow()
            followed = self._followed.setdefault(index, _FollowedIndex(index, follower))
        seconds_left = max(0, deadline - time.monotonic())
        try:
            return followed.current(min(seconds_left, _MOST_SECONDS))
        except StoreError as error:
            if time.monotonic() < deadline:
                raise
            raise DeadlineError(f"the deadline has passed: {error.message}", error.hint) from None

    def warm(self) -> None:
        """Loads every index, as a server does before it listens. One that cannot be loaded does not stop it."""
        for index in self._project.registry.recent().plan.indexes:
            try:
                _, neighbours = self.current(index, float("inf"))
                neighbours.settle()
            except FeaturectlError as error:
                logger.error("index `%s` cannot be loaded: %s", index.name, error)

    def follow_all(self) -> None:
        """Takes in every index's changes, so that they do not pile up for the next request. It waits for no replica."""
        self._forget_unused()
        for index in self._project.registry.recent().plan.indexes:
            with suppress(FeaturectlError):  # The replica logs its own troubles.
                self.current(index, 0)

    def _forget_unused(self) -> None:
        used = self._project.registry.recent().plan.indexes
        for index in list(self._followed):
            if index not in used:
                self._followed.pop(index, None)
