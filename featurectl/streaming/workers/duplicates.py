"""How the Kafka gate knows a duplicate: by recent ids in memory, and by looking older ones up in the log."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.plan import Source
from featurectl.compiler.types import INT_MIN
from featurectl.kernels.columns import Bools, Ints, known_in, raw_values, whole
from featurectl.offline import gate
from featurectl.offline.duck import Duck
from featurectl.streaming.kafka.cluster import Offsets
from featurectl.streaming.messages.events import read_log
from featurectl.streaming.stream import Stream

CHUNK_IDS, KEPT_CHUNKS = 100_000, 10


@dataclass
class _Chunk:
    keys: list[str] = field(default_factory=list)
    newest: int = INT_MIN
    reaches: Offsets = field(default_factory=dict)
    """Once the log has these offsets of its topic, it has all of these events."""


class Duplicates:
    """Memory holds every event that is not yet archived, and every event with a time after `_forgotten`.

    A duplicate has its twin's time, so only events up to that time are looked up.
    """

    def __init__(self, stream: Stream, source: Source, duck: Duck) -> None:
        self._stream, self._source, self._duck = stream, source, duck
        self._revision = stream.logs.revision(source)
        self._log = stream.logs.open(source)
        self.load = self._log.load
        self._forgotten = self._log.newest()
        self._known: set[str] = set()
        self._chunks = deque([_Chunk()])
        topic = stream.names.of_source(source).log
        self._topic_id, _ = stream.kafka.describe(topic)
        if source.id:
            for message in stream.kafka.read(topic, self._log.offsets(self._topic_id), stream.kafka.ends(topic)):
                self._remember(read_log(source, [message])[0])
                self.sent({message.partition(): message.offset() + 1})

    def firsts(self, events: pa.Table) -> Bools:
        """Which of these have no earlier twin. From now on they count as seen."""
        if not self._source.id:
            return np.ones(events.num_rows, np.bool_)
        fresh = self._remember(events)
        old = fresh & known_in(whole(events[self._source.id])) & (self._times(events) <= self._forgotten)
        if old.any():
            fresh[old] = ~gate.in_log(self._duck, self._log, events.filter(old))
        return fresh

    def sent(self, offsets: Offsets) -> None:
        """Notes how far into the log's topic the events so far reach, and forgets old ones that are archived."""
        self._chunks[-1].reaches |= offsets
        if len(self._chunks[-1].keys) >= CHUNK_IDS:
            self._chunks.append(_Chunk())
        while len(self._chunks) > KEPT_CHUNKS:
            oldest, archived = self._chunks[0], self._log.offsets(self._topic_id)
            if any(archived.get(partition, 0) < offset for partition, offset in oldest.reaches.items()):
                break
            self._known.difference_update(self._chunks.popleft().keys)
            self._forgotten = max(self._forgotten, oldest.newest)

    def is_outdated(self) -> bool:
        """Whether a file has been ingested, whose events this knows nothing of."""
        if self._source.id and (revision := self._stream.logs.revision(self._source)) != self._revision:
            self._revision, self._log = revision, self._stream.logs.open(self._source)
        return self._log.load != self.load

    def _remember(self, events: pa.Table) -> Bools:
        ids = whole(events[self._source.id])
        parts = (column.cast(pa.string()) for column in (whole(events[self._source.time]).cast(pa.int64()), ids))
        keys = pc.binary_join_element_wise(*parts, " ").to_numpy(zero_copy_only=False).tolist()
        known, fresh, chunk = self._known, np.ones(len(keys), np.bool_), self._chunks[-1]
        if not ids.null_count and known.isdisjoint(keys) and len(set(keys)) == len(keys):
            known.update(keys)
            chunk.keys += keys
        else:
            for row, key in enumerate(keys):
                if key in known:
                    fresh[row] = False
                elif key is not None:
                    known.add(key)
                    chunk.keys.append(key)
        chunk.newest = max(chunk.newest, int(self._times(events).max(initial=INT_MIN)))
        return fresh

    def _times(self, events: pa.Table) -> Ints:
        return raw_values(whole(events[self._source.time]), np.int64)
