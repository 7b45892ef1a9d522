"""Waits for the events that have been sent so far to get through each stage."""

import time
from collections.abc import Sequence

from featurectl.compiler.plan import Source
from featurectl.errors import ConflictError, StoreError
from featurectl.online.feed import Feed
from featurectl.registry.jobs import Job
from featurectl.streaming.flink.cluster import Cluster
from featurectl.streaming.stream import Stream

PATIENCE = 90
"""Seconds that a stage may go without making progress."""
_GATE_SECONDS = 30
_LEVEL_SECONDS = 2
_ROUNDS = 10


class StalledJob(StoreError):
    """Flink is not getting anywhere with a job."""


def for_gate(stream: Stream, source: Source) -> bool:
    """Whether it gets there soon. What it has not read yet stays in Kafka, so callers may go on regardless."""
    kafka, names = stream.kafka, stream.names.of_source(source)
    deadline = time.monotonic() + _GATE_SECONDS
    for topic, ends in {topic: kafka.ends(topic) for topic in (names.pushes, str(source.topic))}.items():
        while kafka.waiting_since(topic, kafka.committed(names.gates, topic), ends) is not None:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
    return True


def for_members(stream: Stream, group: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not stream.kafka.members(group):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def until_level(stream: Stream, cluster: Cluster, jobs: Sequence[Job]) -> None:
    """More events come while new jobs work through their backlog, so this goes round until a round is short."""
    for _ in range(_ROUNDS):
        began = time.monotonic()
        for job in jobs:
            for_job(stream, cluster, job, PATIENCE)
        if time.monotonic() - began < _LEVEL_SECONDS * len(jobs):
            return


def for_job(stream: Stream, cluster: Cluster, job: Job, patience: float) -> None:
    """Until the job's seeds, and the events that have passed the gate, are in its generation's rows."""
    _for_flink(stream, cluster, job, patience)
    for store in stream.generations.each:
        _for_writer(stream, job, store)


def _for_flink(stream: Stream, cluster: Cluster, job: Job, patience: float) -> None:
    """Flink publishes its offsets once a checkpoint has completed, which has also flushed the tiles."""
    kafka, names = stream.kafka, stream.names.of_job(job.generation)
    name, log = stream.names.in_flink(job.view.name, job.generation), stream.names.of_source(job.source).log
    ends = {topic: kafka.ends(topic) for topic in (names.seeds, log)}
    read = {names.seeds: {}, log: dict(enumerate(job.offsets))}
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        running = cluster.jobs().get(name)
        if running and cluster.checkpoint(running, patience):
            time.sleep(0.1)
            before, read = read, {topic: read[topic] | kafka.committed(names.readers, topic) for topic in read}
            if all(kafka.waiting_since(topic, read[topic], ends[topic]) is None for topic in read):
                return
            deadline = time.monotonic() + patience if read != before else deadline
        time.sleep(0.3)
    cause = cluster.last_failure(name) or "it may be waiting for a free slot"
    hint = "mend the cause, then run the command again. Flink's own pages and logs have more"
    raise StalledJob(f"the Flink job of view `{job.view.name}` is making no progress: {cause}", hint)


def _for_writer(stream: Stream, job: Job, store: str) -> None:
    names = stream.names.of_job(job.generation)
    ends, feed = stream.kafka.ends(names.tiles), Feed(stream.generations.each[store], job.view, job.generation)
    is_at_work = for_members(stream, names.writers_of(store), _GATE_SECONDS)
    before, deadline = None, time.monotonic() + PATIENCE * is_at_work
    while time.monotonic() < deadline:
        progress = feed.progress(ends)
        if progress is None:
            message = f"the new rows of view `{job.view.name}` were dropped from the online store meanwhile"
            raise ConflictError(message, "run the command again")
        if all(progress[partition].offset >= end for partition, end in ends.items()):
            return
        if progress != before:
            before, deadline = progress, time.monotonic() + PATIENCE
        time.sleep(0.05)
    hint = "check that `featurectl worker writer` is running, and read its output"
    where = f", in store `{store}`" * (len(stream.generations.each) > 1)
    raise StoreError(f"no writer is putting the tiles of view `{job.view.name}` online{where}", hint)
