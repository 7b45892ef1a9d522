"""Online lookups against whichever plan is applied at that moment."""

from typing import Any

import pyarrow as pa

from featurectl.errors import StoreError
from featurectl.lifecycle.project import Project
from featurectl.online.lookup import ServiceLookup
from featurectl.registry.versions import Applied


class Lookups:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._prepared: dict[str, tuple[Applied, ServiceLookup]] = {}

    def __call__(self, service: str, request: Any, at: int | None) -> pa.Table:
        applied = self._project.registry.recent()
        while True:
            try:
                return self._lookup(applied, service)(request, at)
            except StoreError:
                # An apply drops the old plan's rows as soon as it has switched.
                stale, applied = applied, self._project.registry.current()
                if applied.version == stale.version:
                    raise

    def _lookup(self, applied: Applied, service: str) -> ServiceLookup:
        prepared = self._prepared.get(service)
        if prepared is None or prepared[0] is not applied:
            applied = applied if applied.version else self._project.applied()
            generations = self._project.generations(applied.namespace)
            lookup = ServiceLookup(applied.plan, applied.plan.service(service), generations)
            prepared = self._prepared[service] = applied, lookup
        return prepared[1]
