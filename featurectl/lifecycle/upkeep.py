"""`materialize`, `ingest` and `push`, which keep online rows up with the log, and `compact`, which keeps it tidy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featurectl.compiler.plan import Source
from featurectl.errors import FeaturectlError, InputError
from featurectl.lifecycle import garbage, streams
from featurectl.lifecycle.materialize import Goal, Materialized, Materializer
from featurectl.lifecycle.project import Project
from featurectl.offline import compaction, intake
from featurectl.streaming import pushes


def materialize(
    project: Project,
    until: int | None,
    rebuild: bool,
    announce: Callable[[str], None],
    source: str | None = None,
    *,
    verify: bool = True,
    engine: str = "local",
) -> list[Materialized]:
    project.applied()
    with project.workspace.turn("online"):
        applied = project.applied()  # An apply may have held the lock.
        plan, stream = applied.plan, project.stream(applied.namespace)
        streaming = [one for one in plan.sources if stream and one.topic and source in (None, one.name)]
        if streaming and until is not None:
            hint = "for the past use `featurectl join`, or stop streaming first with `featurectl down`"
            raise InputError(f"the rows cannot be held at an instant while `{streaming[0].name}` is streaming", hint)
        views = [view for view in plan.views if source in (None, view.source)]
        streamed = [view for view in views if plan.source(view.source) in streaming]
        generations = project.generations(applied.namespace)
        goals = [Goal(view, until, rebuild or until is not None) for view in views if view not in streamed]
        reports = Materializer(project.workspace, project.logs, generations, plan, announce, engine).reach(goals)
        if stream and streaming:
            stream.create_topics(streaming)
            for one in streaming if verify else ():
                streams.flush(stream, one)
            reports += streams.reach(stream, plan, streamed, announce, rebuild=rebuild, verify=verify)
            streams.await_gates(stream, streaming)
        if source is None or (streaming and any(report.rebuilt for report in reports)):
            garbage.collect(project)
        elif any(report.rebuilt for report in reports):
            generations.collect(project.applied().plan.views)
    return sorted(reports, key=lambda report: report.view)


def ingest(
    project: Project,
    source: str,
    paths: Sequence[Path],
    options: intake.FileOptions,
    progress: Callable[[int, int], None],
) -> intake.Ingested:
    """Flink cannot see what a file adds to the log, so a streaming source's views get new generations."""
    applied = project.applied()
    declared, stream = writable(applied.plan.source(source)), project.stream(applied.namespace)
    if stream and declared.topic:
        streams.flush(stream, declared)  # What was sent before comes before in the log.
    result = intake.ingest(project.workspace, project.logs, applied.plan, declared, paths, options, progress)
    if declared.topic and project.stream(applied.namespace):
        _put_online(project, source)
        result.online = True
    return result


def push(project: Project, source: str, events: Any) -> intake.Ingested:
    applied = project.applied()
    declared = writable(applied.plan.source(source))
    if declared.topic and (stream := project.stream(applied.namespace)):
        return pushes.push(stream, applied.plan, declared, events)
    # Asked first, so that a store that is down fails the push while it can still be repeated safely.
    project.generations(applied.namespace).heads(applied.plan.views)
    result = intake.push(project.workspace, project.logs, applied.plan, declared, events)
    _put_online(project, source)
    result.online = True
    # The push has succeeded, and an error now would invite the caller to repeat it.
    with suppress(FeaturectlError, OSError):
        compaction.merge_small_files(project.logs, declared, compaction.AFTER_PUSH)
    return result


def writable(source: Source) -> Source:
    if source.table:
        hint = "append the events to that table, then run `featurectl materialize`"
        raise InputError(f"source `{source.name}` is your own table {source.table}, which is only read", hint)
    return source


def _put_online(project: Project, source: str) -> None:
    try:
        materialize(project, None, False, lambda _: None, source, verify=False)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("the events are in the log, but not online: run `featurectl materialize`")
        raise
    except FeaturectlError as error:
        hint = f"do not send them again: {error.hint}, then run `featurectl materialize`"
        raise type(error)(f"the events are in the log, but not online: {error.message}", hint) from None


@dataclass(frozen=True)
class Compacted:
    source: str
    files_merged_away: int
    snapshots_expired: int
    files_deleted: int


def compact(project: Project, sources: Sequence[Source], grace: int) -> list[Compacted]:
    logs = project.logs
    return [
        Compacted(
            declared.name,
            compaction.merge_small_files(logs, declared, compaction.THOROUGH),
            logs.commit(declared, lambda log: log.expire_snapshots(keep=1)),
            logs.commit(declared, lambda log: compaction.delete_unused_files(log, grace)),
        )
        for declared in sources
        if not declared.table
    ]
