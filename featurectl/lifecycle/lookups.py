"""Online lookups against whichever plan is applied at that moment."""

from typing import Any

import pyarrow as pa

from featurectl.errors import StoreError
from featurectl.lifecycle.project import Project
from featurectl.online.generations import Generations
from featurectl.online.lookup import ServiceLookup
from featurectl.online.store import OnlineStore
from featurectl.registry.versions import Applied


class Lookups:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._prepared: dict[str, tuple[Applied, OnlineStore, ServiceLookup]] = {}

    def __call__(self, service: str, request: Any, at: int | None) -> pa.Table:
        project = self._project
        applied, store = project.registry.recent(), project.online
        while True:
            try:
                return self._lookup(applied, store, service)(request, at)
            except StoreError:
                # An apply drops the old plan's rows as soon as it has switched, and `down` stops the store.
                stale, applied, store = (applied.version, store), project.registry.current(), project.online
                if (applied.version, store) == stale:
                    raise

    def _lookup(self, applied: Applied, store: OnlineStore, service: str) -> ServiceLookup:
        prepared = self._prepared.get(service)
        if prepared is None or prepared[0] is not applied or prepared[1] is not store:
            applied = applied if applied.version else self._project.applied()
            lookup = ServiceLookup(applied.plan, applied.plan.service(service), Generations(store, applied.namespace))
            prepared = self._prepared[service] = applied, store, lookup
        return prepared[2]
