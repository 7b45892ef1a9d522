"""The state that the parts of `FeatureStore` share. Each piece is imported and made when it is first needed."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from featurectl.platform.errors import InputError, shown
from featurectl.project import Project
from featurectl.store.arguments import PathLike, Time, deadline_in, micros, path_of, words
from featurectl.store.scoring_front import LocalFront

if TYPE_CHECKING:
    from featurectl.monitoring.feature_log import FeatureLog
    from featurectl.online.replica.view import Collocated
    from featurectl.online.result import LookupResult
    from featurectl.operations.loaded_models import LoadedModels
    from featurectl.project.lookups import Lookups
    from featurectl.retrieval.retriever import Retriever


class _Background(NamedTuple):
    """The parts that have threads of their own."""

    feature_log: FeatureLog
    models: LoadedModels


class Base:
    """Opens the project, and keeps what the methods of `FeatureStore` have started."""

    def __init__(self, path: PathLike = ".", *, collocate: Iterable[str] = ()) -> None:
        """Opens the project in a folder.

        Args:
            path: The folder that has the `.feat` files.
            collocate: The views to keep a copy of in this process, so that lookups of them need no round trip. Each is
                loaded now, or once it is applied, and is then kept current.
        """
        views = collocate or ()
        if isinstance(views, bytes) or not isinstance(views, Iterable):
            raise InputError(f"`collocate`: {shown(collocate)} names no views", 'give a list, such as ["items"]')
        self._project = Project(path_of(path, "path"))
        self._starting = threading.Lock()
        # Both are by process id. A fork does not copy threads, and may copy a lock that is taken.
        self._backgrounds: dict[int, _Background] = {}
        self._retrievers: dict[int, Retriever] = {}
        # A replica's thread holds on to the project, and so to its memory.
        weakref.finalize(self, self._project.stop_replicas)
        self._project.collocate(words(views, "collocate"))

    def collocated(self) -> dict[str, Collocated]:
        """Returns the state of each collocated view, by its name.

        Each has its `staleness` in seconds, its size in `rows` and `bytes`, and any `problem`. `is_live` tells whether
        lookups are reading it. If not, they read the online store.
        """
        return {name: replica.status() for name, replica in self._project.replicas.by_name.items()}

    @cached_property
    def _lookups(self) -> Lookups:
        from featurectl.operations.mender import Mender
        from featurectl.project.lookups import Lookups

        return Lookups(self._project, Mender(self._project))

    @property
    def _retriever(self) -> Retriever:
        retriever = self._retrievers.get(os.getpid())
        if retriever:
            return retriever
        from featurectl.retrieval.retriever import Retriever

        return self._retrievers.setdefault(os.getpid(), Retriever(self._project, self._lookups, self._lookups.answer))

    def _background(self) -> _Background:
        with self._starting:
            if os.getpid() not in self._backgrounds:
                from featurectl.monitoring.feature_log import FeatureLog
                from featurectl.operations.loaded_models import LoadedModels

                feature_log = FeatureLog(self._project.workspace)
                self._backgrounds[os.getpid()] = _Background(feature_log, LoadedModels(self._project, feature_log))
            return self._backgrounds[os.getpid()]

    def _front(self, request: Any, at: Time | None, timeout: float | None) -> LocalFront:
        """Returns the front through which one call scores, retrieves or ranks."""
        return LocalFront(self._lookups, self._models, self._record, request, micros(at, "at"), deadline_in(timeout))

    def _models(self) -> LoadedModels:
        return self._background().models

    def _record(self, result: LookupResult) -> None:
        """Offers a lookup's result to the feature log, if that is on."""
        if self._project.workspace.own_settings.log_sample_rate:
            self._background().feature_log.record(result)

    def _stop_background(self) -> None:
        """Drops the indexes, unloads the models, and writes the feature log's buffer."""
        self._retrievers.clear()
        background = self._backgrounds.pop(os.getpid(), None)
        if background:
            background.models.close()  # Its shadows may still add to the log.
            background.feature_log.close()
