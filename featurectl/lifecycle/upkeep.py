"""`materialize` and `push`, which keep online rows up with the log, and `compact`, which keeps the log tidy."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from featurectl.errors import FeaturectlError
from featurectl.lifecycle.materialize import Goal, Materialized, Materializer
from featurectl.lifecycle.project import Project
from featurectl.offline import compaction, intake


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
    result = intake.push(project.workspace, project.logs, applied.plan, declared, events)
    try:
        materialize(project, None, False, lambda _: None, source)
    except FeaturectlError as error:
        hint = f"do not push them again: {error.hint}, then run `featurectl materialize`"
        raise type(error)(f"the events are in the log, but not online: {error.message}", hint) from None
    # The push has succeeded, and an error now would invite the caller to repeat it.
    with suppress(FeaturectlError, OSError):
        compaction.merge_small_files(project.logs, declared, compaction.AFTER_PUSH)
    return result


@dataclass(frozen=True)
class Compacted:
    source: str
    files_merged_away: int
    snapshots_expired: int
    files_deleted: int


def compact(project: Project, source: str | None, grace: int) -> list[Compacted]:
    plan, logs = project.applied().plan, project.logs
    return [
        Compacted(
            declared.name,
            compaction.merge_small_files(logs, declared, compaction.THOROUGH),
            logs.commit(declared, lambda log: log.expire_snapshots(keep=1)),
            logs.commit(declared, lambda log: compaction.delete_unused_files(log, grace)),
        )
        for declared in ([plan.source(source)] if source else plan.sources)
    ]
