"""`materialize` and `push`: the two commands that keep online rows up with the log."""

from collections.abc import Callable
from typing import Any

from featurectl.errors import FeaturectlError
from featurectl.lifecycle.materialize import Goal, Materialized, Materializer
from featurectl.lifecycle.project import Project
from featurectl.offline import intake


def materialize(
    project: Project, until: int | None, rebuild: bool, announce: Callable[[str], None], source: str | None = None
) -> list[Materialized]:
    project.applied()
    with project.workspace.lock("online"):
        applied = project.applied()  # An apply may have held the lock.
        generations = project.generations(applied.namespace)
        views = [view for view in applied.plan.views if source in (None, view.source)]
        materializer = Materializer(project.workspace, project.logs, generations, applied.plan, announce)
        reports = materializer.reach([Goal(view, until, rebuild or until is not None) for view in views])
        if source is None or any(report.rebuilt for report in reports):
            generations.collect(project.applied().plan.views)
    return reports


def push(project: Project, source: str, events: Any) -> intake.Ingested:
    applied = project.applied()
    declared = applied.plan.source(source)
    # Asked first, so that a store that is down fails the push while it can still be repeated safely.
    project.generations(applied.namespace).heads(applied.plan.views)
    result = intake.push(project.workspace, project.logs, declared, events)
    try:
        materialize(project, None, False, lambda _: None, source)
    except FeaturectlError as error:
        hint = f"do not push them again: {error.hint}, then run `featurectl materialize`"
        raise type(error)(f"the events are in the log, but not online: {error.message}", hint) from None
    return result
