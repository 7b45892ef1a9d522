"""The Kafka gate: from a source's topic and its pushes, to its log's topic and its dead-letter topic."""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.kernels.columns import whole
from featurectl.kernels.convert import Problem, Raw
from featurectl.kernels.frames import frame_of
from featurectl.offline import gate, intake
from featurectl.offline.duck import connect
from featurectl.streaming.kafka.cluster import TIMEOUT, send
from featurectl.streaming.kafka.member import Member, Place, offsets_after
from featurectl.streaming.messages import events
from featurectl.streaming.messages.incoming import Decoder
from featurectl.streaming.messages.rejects import reject_message
from featurectl.streaming.stream import Stream
from featurectl.streaming.workers.duplicates import Duplicates
from featurectl.telemetry.workers import WorkerMetrics

_BATCH_SECONDS = 0.125
_logger = logging.getLogger("featurectl.worker")
_Outgoing = Iterator[dict[str, Any]]


class Gate:
    def __init__(self, stream: Stream, source: Source, name: str | None) -> None:
        stream.create_topics([source])
        self._stream, self._source, self._name = stream, source, name
        self._names = stream.names.of_source(source)
        self._partitions = stream.kafka.describe(self._names.log)[1]
        self._metrics, self._admitted = WorkerMetrics("gate", source.name), 0
        self._decoder = Decoder(stream.settings)
        self._duplicates: Duplicates | None = None
        # Arrow loads pandas when it first converts a list, which would hold up the first event.
        gate.validate(source, self._decoder.columns(source, [b"{}"])[0], 0)

    def run(self, stop: threading.Event) -> None:
        """Events, rejects and offsets are committed in one transaction. After any failure, all starts afresh."""
        stream, names = self._stream, self._names
        producer = stream.kafka.transactional_producer(f"{names.gates}.{self._name or uuid.uuid4()}")

        def resume(places: list[Place]) -> dict[Place, int]:
            offsets = member.committed(places)
            topic = str(self._source.topic)
            if lost := stream.kafka.expired(topic, {p: at for (name, p), at in offsets.items() if name == topic}):
                _logger.error("%d messages of topic %s expired before the gate read them", lost, topic)
            # Only now is all that their last reader admitted in the log's topic.
            self._duplicates = Duplicates(stream, self._source, duck) if places else None
            return offsets

        topics = [str(self._source.topic), names.pushes]
        member = Member(stream.kafka, names.gates, topics, self._name, resume, _BATCH_SECONDS)
        with closing(member), connect(stream.workspace) as duck:
            while not stop.is_set():
                messages, duplicates = member.take(), self._duplicates
                if not messages or not duplicates:
                    self._metrics.idle()
                    continue
                if self._source not in stream.registry.current().plan.sources:
                    return  # These may have been sent for the new declaration.
                began, self._admitted = time.monotonic(), 0
                outgoing = list(self._outgoing(messages, duplicates))

                producer.begin_transaction()
                places = send(producer, outgoing)
                # Asked after sending: so whoever ingests a file finds in the topic all that was checked without it.
                if duplicates.is_outdated():
                    producer.abort_transaction(3 * TIMEOUT)
                    member.rewind()
                    continue
                member.commit(producer, offsets_after(messages))
                duplicates.sent({partition: offset + 1 for topic, partition, offset in places if topic == names.log})
                self._metrics.committed(messages, self._admitted, began)
                self._metrics.rejects.inc(sum(topic == names.rejects for topic, _, _ in places))

    def _outgoing(self, messages: Sequence[Any], duplicates: Duplicates) -> _Outgoing:
        topic = self._names.pushes
        given = [message for message in messages if message.topic() != topic]
        for push in [message for message in messages if message.topic() == topic] if len(given) < len(messages) else []:
            yield from self._from_push(push, duplicates)
        if given:
            values = [message.value() or b"" for message in given]
            columns, indexes, problems = self._decoder.columns(self._source, values)
            yield from self._admit(columns, duplicates, lambda row, found: problems.update({indexes[row]: found}))
            yield from (self._reject(given[index], values[index], problems[index]) for index in sorted(problems))

    def _from_push(self, message: Any, duplicates: Duplicates) -> _Outgoing:
        """A push was validated when it was made, but perhaps under an earlier declaration."""
        table, problems = events.read_push(message), dict[int, Problem]()
        columns = intake.declared_columns(frame_of(table, "a push", self._source.columns), self._source)
        yield from self._admit(columns, duplicates, problems.__setitem__)
        for row, problem in problems.items():
            yield self._reject(message, json.dumps(table.slice(row, 1).to_pylist()[0], default=str).encode(), problem)

    def _admit(
        self, columns: Mapping[str, Raw], duplicates: Duplicates, refuse: Callable[[int, Problem], None]
    ) -> _Outgoing:
        source, now = self._source, times.now()
        table, problems = gate.validate(source, columns, now)
        texts, too_large = events.as_text(table)
        if too_large:
            rows = np.delete(np.arange(table.num_rows + len(problems)), list(problems))
            problems |= {int(rows[index]): problem for index, problem in too_large.items()}
            kept = np.delete(np.arange(table.num_rows), list(too_large))
            table, texts = table.take(kept), texts.take(kept)
        for row, problem in problems.items():
            refuse(row, problem)
        firsts = duplicates.firsts(table)
        stamps = whole(table[source.time]).filter(firsts)
        self._admitted += len(stamps)
        for message in events.log_messages(texts.filter(firsts), stamps, self._partitions, now, duplicates.load):
            yield message | {"topic": self._names.log}

    def _reject(self, message: Any, text: bytes, problem: Problem) -> dict[str, Any]:
        return reject_message(self._source.name, message, text, problem, times.now()) | {"topic": self._names.rejects}
