"""How a project stands: its plan, its logs, how far each view's rows have got, and its stream."""

from dataclasses import dataclass, field
from typing import Literal

from featurectl.compiler import times
from featurectl.compiler.plan import Plan
from featurectl.errors import FeaturectlError, StoreError
from featurectl.lifecycle.project import Project
from featurectl.offline.log import Log
from featurectl.online.generations import Generation
from featurectl.stack.processes import ProcessStatus, processes
from featurectl.streaming.flink.cluster import Cluster, FlinkJob
from featurectl.streaming.health import JobHealth, SourceHealth, job_health, source_health
from featurectl.streaming.kafka.cluster import Kafka
from featurectl.streaming.stream import Stream

State = Literal["current", "streaming", "behind", "held", "missing", "unknown"]


@dataclass
class SourceStatus:
    name: str
    events: int
    stream: SourceHealth | None = None


@dataclass
class ViewStatus:
    name: str
    version: str
    state: State
    generation: str | None
    until: str | None
    job: JobHealth | None = None


@dataclass
class KafkaStatus:
    bootstrap_servers: str | None = None
    error: str | None = None


@dataclass
class FlinkStatus:
    url: str | None = None
    task_managers: int | None = None
    error: str | None = None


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
    kafka: KafkaStatus = field(default_factory=KafkaStatus)
    flink: FlinkStatus = field(default_factory=FlinkStatus)
    processes: list[ProcessStatus] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What keeps events from reaching the log or the rows. Empty if all is healthy."""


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
    report.processes = list(processes(project.workspace.root).values())
    if project.workspace.settings.kafka_servers:
        _add_services(report, project, project.stream(applied.namespace), plan)
    report.problems = _problems(report)
    return report


def _add_services(report: Status, project: Project, stream: Stream | None, plan: Plan) -> None:
    settings, running = project.workspace.settings, {}
    report.kafka.bootstrap_servers, report.flink.url = settings.kafka_servers, settings.flink_url or None
    try:
        cluster = Cluster(settings)
        report.flink.task_managers, running = cluster.task_managers(), cluster.jobs()
    except FeaturectlError as error:
        report.flink.error = str(error)
    try:
        kafka = stream.kafka if stream else Kafka(settings)
        kafka.brokers(3)
        if stream:
            _add_stream(report, stream, plan, running)
    except FeaturectlError as error:
        report.kafka.error = str(error)


def _add_stream(report: Status, stream: Stream, plan: Plan, running: dict[str, FlinkJob]) -> None:
    topics, jobs = stream.kafka.topics().keys(), stream.jobs.all()
    for source, shown in zip(plan.sources, report.sources, strict=True):
        if topics >= {source.topic, *stream.names.of_source(source).topics}:
            shown.stream = source_health(stream, source)
    for view, listed in zip(plan.views, report.views, strict=True):
        source, job = plan.source(view.source), jobs.get(listed.generation or "")
        if source.topic and listed.generation:
            listed.state = "behind"
        if job and topics >= {stream.names.of_source(source).log, *stream.names.of_job(job.generation).topics}:
            listed.job = job_health(stream, job, running.get(stream.names.in_flink(view.name, job.generation)))
            if listed.job.state != "gone" and job.load == stream.logs.open(source).load:
                listed.state = "streaming"


def _problems(report: Status) -> list[str]:
    problems = [error for error in (report.online_error, report.kafka.error, report.flink.error) if error]
    problems += [f"{p.name} is not running: see {p.log}" for p in report.processes if not p.running]
    for source in report.sources:
        if source.stream:
            idle = {"gate": source.stream.gates, "archiver": source.stream.archivers}
            problems += [f"no {role} is working on source `{source.name}`" for role, n in idle.items() if not n]
    for view in report.views:
        if view.job and view.job.state != "running":
            problems.append(f"the Flink job of view `{view.name}` is {view.job.state}")
        if view.job and not view.job.writers:
            problems.append(f"no writer is working on view `{view.name}`")
        if report.kafka.bootstrap_servers and view.state == "missing":
            problems.append(f"view `{view.name}` has no rows: run `featurectl materialize`")
    return problems


def _state(generation: Generation | None, log: Log) -> State:
    if generation is None:
        return "missing"
    if generation.until is not None:
        return "held"
    return "current" if generation.mark == log.mark else "behind"
