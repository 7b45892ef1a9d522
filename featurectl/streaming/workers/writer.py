"""The writer, which merges the messages of a job's tile topic into its generation's rows."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from featurectl.offline.stale import whole_tiles
from featurectl.offline.tiles import KeyedTiles
from featurectl.online.tile_writer import TileWriter
from featurectl.platform.errors import StoreError
from featurectl.platform.telemetry.workers import WorkerMetrics
from featurectl.registry.jobs import Job
from featurectl.streaming.archive import drain
from featurectl.streaming.job_faults import can_resume
from featurectl.streaming.kafka.cluster import Offsets, Place
from featurectl.streaming.kafka.member import Member, offsets_after
from featurectl.streaming.messages.tiles import TileFormat
from featurectl.streaming.stream import Stream

_BATCH_SECONDS = 0.125
_CHECK_SECONDS = 1.0


class Writer:
    """Feeds one job's tiles to one online store.

    Rows and the tile topic's offsets change in one compare-and-swap, and a writer resumes from the offsets in the
    store. So no tile is missed if Redis forgets writes, or if two writers overlap.
    """

    def __init__(self, stream: Stream, job: Job, name: str | None, store: str) -> None:
        self._stream = stream
        self._job = job
        self._name = name
        self._store = store
        self._names = stream.names.of_job(job.generation)
        self._format = TileFormat(job.view, job.generation)
        self._tile_writer = TileWriter(stream.generations.each[store], job.view, job.generation, self._tiles_from_log)
        self._metrics = WorkerMetrics("writer", job.view.name)
        self._tile_writer.warm()
        self._next: Offsets = {}
        """The offsets that the store should have, for the partitions that this writer reads."""

    def run(self, stop: threading.Event) -> None:
        """Writes batches until `stop` is set."""
        checked_at = time.monotonic()
        group = self._names.writers_of(self._store)
        member = Member(self._stream.kafka, group, [self._names.tiles], self._name, self._resume, _BATCH_SECONDS)
        with closing(member):
            while not stop.is_set():
                messages = member.take()
                if not messages:
                    self._metrics.idle()
                elif not self._write(messages):
                    partitions = {message.partition() for message in messages}
                    if self._stored(list(partitions)) is None:
                        stop.wait(_CHECK_SECONDS)  # Nothing reads this generation's rows any more.
                        continue
                    member.rewind()
                if self._next and time.monotonic() - checked_at > _CHECK_SECONDS:
                    checked_at = time.monotonic()
                    member.publish(self._next_by_place())
                    # The store may have come back without its last writes, with no new tile to show it.
                    if self._stored(list(self._next)) not in (None, self._next):
                        member.rewind()

    def _write(self, messages: Sequence[Any]) -> bool:
        """Merges a batch into the rows. Returns False, and changes nothing, if the store is not at its start."""
        began = time.monotonic()
        firsts = {message.partition(): message for message in reversed(messages)}
        start = {partition: message.offset() for partition, message in firsts.items()}
        end = {partition: offset for (_, partition), offset in offsets_after(messages).items()}
        keys, tiles = self._format.read([message.value() or b"" for message in messages])
        if not self._tile_writer.merge(keys, tiles, start, end):
            return False
        self._next |= end
        self._metrics.committed(messages, len(keys), began)
        return True

    def _tiles_from_log(self, keys: list[pa.Array]) -> Iterator[KeyedTiles]:
        """Returns all of these entities' tiles, with every event that has passed the gate."""
        stream = self._stream
        # The job's own declaration may lack a column that the source has gained, which the log must not lose.
        for source in stream.registry.current().plan.sources:
            if source.name == self._job.source.name and source.origin.is_streamed:
                drain(stream, source)
        return whole_tiles(stream.workspace, stream.logs.open_past(self._job.source), self._job.view, None, keys)

    def _stored(self, partitions: list[int]) -> Offsets | None:
        """Returns the offsets that the store has, or None if it no longer has the generation."""
        progress = self._tile_writer.progress(partitions)
        return None if progress is None else {partition: made.offset for partition, made in progress.items()}

    def _resume(self, places: list[Place]) -> dict[Place, int]:
        self._next = self._stored([partition for _, partition in places]) or {}
        if self._next and not can_resume(self._stream, self._job, self._next):
            message = f"Kafka no longer has the tiles that view `{self._job.view.name}` is waiting for"
            raise StoreError(message, "run `featurectl materialize`")
        return self._next_by_place()

    def _next_by_place(self) -> dict[Place, int]:
        return {(self._names.tiles, partition): offset for partition, offset in self._next.items()}
