"""`plan` and `apply`."""

from collections.abc import Callable
from dataclasses import dataclass

from featurectl.compiler.diff import Change, diff
from featurectl.compiler.plan import Plan
from featurectl.lifecycle.project import Project
from featurectl.registry.versions import Applied, overtaken


@dataclass(frozen=True)
class Proposal:
    """What `apply` would do."""

    base: Applied
    plan: Plan
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Outcome:
    version: int
    changes: tuple[Change, ...]


def propose(project: Project) -> Proposal:
    plan = project.compile()
    base = project.registry.current()
    for source in plan.sources:
        if source not in base.plan.sources and (base.version or source.table):
            project.logs.check(source)
    return Proposal(base, plan, diff(base.plan, plan))


def apply(project: Project, proposal: Proposal, announce: Callable[[str], None]) -> Outcome:
    """Until the switch, all that this makes is unseen: new logs, new columns, and rows under new view versions."""
    from featurectl.lifecycle.materialize import Goal, Materializer

    plan, base, registry = proposal.plan, proposal.base, project.registry
    generations = project.generations(registry.create())
    with project.workspace.lock("online"):
        if registry.current().version != base.version:
            raise overtaken()
        for source in plan.sources:
            project.logs.prepare(source)

        # While `materialize --until` holds a source's views at some instant, its new views are built to match.
        serving = dict(zip(base.plan.views, generations.heads(base.plan.views), strict=True))
        held = {view.source: head.generation.until for view, head in serving.items() if head.generation}
        logs = {source.name: project.logs.open(source) for source in plan.sources}
        ready = {
            head.key
            for view, head in serving.items()
            if head.generation and view.source in logs and logs[view.source].grew_from(head.generation.mark)
        }
        goals = [Goal(view, held.get(view.source)) for view in plan.views if generations.head_key(view) not in ready]
        materializer = Materializer(project.workspace, project.logs, generations, plan, announce)
        materializer.reach(goals)

        if proposal.changes or not base.version:
            version = registry.switch(base.version, plan).version
            # A push from another machine may have landed during the build, and have seen only the old views.
            materializer.reach(goals)
        else:
            version = base.version
            registry.republish(base)
        generations.collect(registry.current().plan.views)
    return Outcome(version, proposal.changes)
