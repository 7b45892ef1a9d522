"""The versions that have passed the Kafka gate, and may not be in the log yet."""

from collections import deque
from typing import NamedTuple

import pyarrow as pa

from featurectl.compiler.plan import Source
from featurectl.streaming.archive import unarchived
from featurectl.streaming.kafka.cluster import Offsets
from featurectl.streaming.messages.events import read_log
from featurectl.streaming.stream import Stream


class _Batch(NamedTuple):
    events: pa.Table
    reaches: Offsets
    """Once the log has these offsets of its topic, it has these events."""


class Pending:
    """Keeps each batch until it is archived. `log` and then `events` are every version that the source has had."""

    def __init__(self, stream: Stream, source: Source) -> None:
        self._stream = stream
        self._source = source
        self._topic_id = stream.kafka.describe(stream.names.of_source(source).log).id
        self._revision = stream.logs.revision(source)
        self.log = stream.logs.open(source)
        self._batches: deque[_Batch] = deque()
        self._unsent: list[pa.Table] = []
        messages = list(unarchived(stream, source, self.log))
        if messages:
            events, _, _ = read_log(source, messages)
            self.add(events)
            self.sent({message.partition(): message.offset() + 1 for message in messages})

    @property
    def events(self) -> pa.Table | None:
        """The versions that `log` may lack, in the order in which they passed, or None."""
        tables = [*(batch.events for batch in self._batches), *self._unsent]
        return pa.concat_tables(tables) if tables else None

    def add(self, events: pa.Table) -> None:
        """Notes versions that are about to be sent to the log's topic."""
        if events.num_rows:
            self._unsent.append(events.select([column.name for column in self._source.logged_columns]))

    def sent(self, offsets: Offsets) -> None:
        """Notes how far into the log's topic the versions so far reach."""
        self._batches += [_Batch(events, offsets) for events in self._unsent]
        self._unsent = []

    def follow_log(self) -> None:
        """Opens the log again if it has changed, and forgets the batches that it now has."""
        revision = self._stream.logs.revision(self._source)
        if revision == self._revision:
            return
        self._revision = revision
        self.log = self._stream.logs.open(self._source)
        archived = self.log.offsets(self._topic_id)
        while self._batches and all(archived.get(part, 0) >= end for part, end in self._batches[0].reaches.items()):
            self._batches.popleft()
