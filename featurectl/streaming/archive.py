"""Moves events from a log's topic into its Iceberg table, exactly once.

The offsets that a snapshot reaches are committed with it, and whatever is before them is passed over. So any
number of processes may archive the same messages.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurectl.compiler.plan import Source
from featurectl.kernels.columns import raw_values, whole
from featurectl.offline import gate
from featurectl.offline.duck import connect
from featurectl.offline.log import Log
from featurectl.streaming.messages.events import read_log
from featurectl.streaming.stream import Stream

COMMIT_BYTES = 64 << 20


def archive(stream: Stream, source: Source, topic_id: str, messages: Sequence[Any]) -> int:
    """Returns how many events that adds.

    In each partition, `messages` must run with no gap from an offset that the log has reached.
    """

    def commit(log: Log) -> int:
        offsets = log.offsets(topic_id)
        fresh = [message for message in messages if message.offset() >= offsets.get(message.partition(), 0)]
        if not fresh:
            return 0
        events, entered, loads = read_log(source, fresh)
        end = log.end + events.num_rows
        events = gate.stamp(source, events, entered, pa.array(np.arange(log.end, end)))
        if source.id and loads != {log.load}:
            # A file has been ingested since the gate looked for their twins, and it could not see these.
            with connect(stream.workspace) as duck:
                events = events.filter(~gate.in_log(duck, log, events))
        by_time = np.argsort(raw_values(whole(events[source.time]), np.int64), kind="stable")
        offsets |= {message.partition(): message.offset() + 1 for message in fresh}
        return log.archive([events.take(by_time)], end, topic_id, offsets)

    return stream.logs.commit(source, commit) if messages else 0


def drain(stream: Stream, source: Source) -> None:
    """Archives all that has passed the gate so far, whether or not an archiver is running."""
    topic = stream.names.of_source(source).log
    topic_id, _ = stream.kafka.describe(topic)
    held: list[Any] = []
    size = 0
    for message in stream.kafka.read(topic, stream.logs.open(source).offsets(topic_id), stream.kafka.ends(topic)):
        held.append(message)
        if (size := size + len(message)) > COMMIT_BYTES:
            archive(stream, source, topic_id, held)
            held, size = [], 0
    archive(stream, source, topic_id, held)
