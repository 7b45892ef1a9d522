"""How each stage of the stream stands: who is working on it, and how far behind it is."""

import time
from dataclasses import dataclass

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.online.feed import Feed
from featurectl.registry.jobs import Job
from featurectl.streaming.flink.cluster import FlinkJob
from featurectl.streaming.kafka.cluster import Offsets
from featurectl.streaming.stream import Stream


@dataclass(frozen=True)
class SourceHealth:
    """A lag in seconds is the age of the oldest message that the stage has yet to commit."""

    topic: str
    gates: int
    gate_lag: int
    gate_lag_seconds: float
    archivers: int
    archiver_lag_seconds: float
    has_rejects: bool
    expired: int
    """Messages that Kafka has deleted unread. Once the gate goes on, only its log tells."""


@dataclass(frozen=True)
class JobHealth:
    state: str
    checkpoint_lag_seconds: float
    """Flink tells how far it has read only at a checkpoint, so up to their interval is normal."""
    writers: int
    writer_lag: int
    writer_lag_seconds: float
    freshness_seconds: float | None
    """Since a row was last written."""


def source_health(stream: Stream, source: Source) -> SourceHealth:
    kafka, names = stream.kafka, stream.names.of_source(source)
    gate = [_lag(stream, topic, kafka.committed(names.gates, topic)) for topic in (str(source.topic), names.pushes)]
    archived = stream.logs.open(source).offsets(kafka.describe(names.log)[0])
    return SourceHealth(
        str(source.topic),
        kafka.members(names.gates),
        sum(messages for messages, _ in gate),
        max(seconds for _, seconds in gate),
        kafka.members(names.archivers),
        _lag(stream, names.log, archived)[1],
        kafka.ends(names.rejects)[0] > kafka.beginnings(names.rejects)[0],
        kafka.expired(str(source.topic), kafka.committed(names.gates, str(source.topic))),
    )


def job_health(stream: Stream, job: Job, running: FlinkJob | None) -> JobHealth:
    """With several online stores, that of the one which is worst off."""
    names, log = stream.names.of_job(job.generation), stream.names.of_source(job.source).log
    _, behind = _lag(stream, log, dict(enumerate(job.offsets)) | stream.kafka.committed(names.readers, log))
    state = running.state if running else "gone"
    found = [JobHealth(state, behind, *_writer_health(stream, job, store)) for store in stream.generations.each]
    return max(found, key=lambda health: (not health.writers, health.writer_lag_seconds))


def _writer_health(stream: Stream, job: Job, store: str) -> tuple[int, int, float, float | None]:
    kafka, names = stream.kafka, stream.names.of_job(job.generation)
    feed = Feed(stream.generations.each[store], job.view, job.generation)
    progress = feed.progress(range(kafka.describe(names.tiles)[1])) or {}
    written = max((made.written_at for made in progress.values() if made.written_at), default=None)
    return (
        kafka.members(names.writers_of(store)),
        *_lag(stream, names.tiles, {partition: made.offset for partition, made in progress.items()}),
        written and round(time.time() - written / times.SECOND, 1),
    )


def _lag(stream: Stream, topic: str, done: Offsets) -> tuple[int, float]:
    beginnings, ends, now = stream.kafka.beginnings(topic), stream.kafka.ends(topic), time.time()
    since = stream.kafka.waiting_since(topic, done, ends)
    if since is None:
        return 0, 0.0
    messages = sum(max(0, end - max(done.get(partition, 0), beginnings[partition])) for partition, end in ends.items())
    return messages, round(max(0, now - since), 1)
