"""How a project stands: its plan, its logs, and how far each view's rows have got."""

from dataclasses import dataclass, field
from typing import Literal

from featurectl.compiler import times
from featurectl.errors import FeaturectlError, StoreError
from featurectl.lifecycle.project import Project
from featurectl.offline.log import Log
from featurectl.online.generations import Generation

State = Literal["current", "behind", "held", "missing", "unknown"]


@dataclass(frozen=True)
class SourceStatus:
    name: str
    events: int


@dataclass(frozen=True)
class ViewStatus:
    name: str
    version: str
    state: State
    generation: str | None
    until: str | None


@dataclass
class Status:
    version: int
    applied_at: str | None
    files: Literal["applied", "changed", "invalid"]
    online_store: str
    online_error: str | None = None
    sources: list[SourceStatus] = field(default_factory=list)
    views: list[ViewStatus] = field(default_factory=list)
    services: list[str] = field(default_factory=list)


def status(project: Project) -> Status:
    applied = project.registry.current()
    plan = applied.plan
    applied_at = times.format_time(applied.applied_at // times.SECOND * times.SECOND) if applied.applied_at else None
    report = Status(
        applied.version, applied_at, "invalid", project.online.name, services=[s.name for s in plan.services]
    )
    try:
        report.files = "applied" if project.compile() == plan else "changed"
    except FeaturectlError:
        if not applied.version:
            raise
    generations: list[Generation | None] = [None] * len(plan.views)
    try:
        if plan.views:
            generations = [head.generation for head in project.generations(applied.namespace).heads(plan.views)]
    except StoreError as error:
        report.online_error = str(error)
    logs = {source.name: project.logs.open(source) for source in plan.sources}
    report.sources = [SourceStatus(name, log.events) for name, log in logs.items()]
    for view, generation in zip(plan.views, generations, strict=True):
        state = "unknown" if report.online_error else _state(generation, logs[view.source])
        until = times.format_time(generation.until) if generation and generation.until is not None else None
        report.views.append(ViewStatus(view.name, view.version, state, generation.id if generation else None, until))
    return report


def _state(generation: Generation | None, log: Log) -> State:
    if generation is None:
        return "missing"
    if generation.until is not None:
        return "held"
    return "current" if generation.mark == log.mark else "behind"
