"""One member of a consumer group, which reads in batches."""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from featurectl.streaming.kafka.cluster import TIMEOUT, Kafka

Place = tuple[str, int]
"""A topic and a partition."""
_BATCH_MESSAGES, _BATCH_BYTES = 20_000, 4 << 20


class Member:
    """The group decides who reads each partition, but not from where.

    Whenever this member's partitions change, `resume` is given them, forgets what the worker held, and returns the
    offsets to read from. A partition that it leaves out is read from its beginning.
    """

    def __init__(
        self,
        kafka: Kafka,
        group: str,
        topics: Sequence[str],
        name: str | None,
        resume: Callable[[list[Place]], Mapping[Place, int]],
        period: float,
    ) -> None:
        # A member with a name takes its place back at once after a crash, without waiting for its session to end.
        named = {"group.instance.id": name} if name else {}
        # The broker gathers messages for a moment, which costs it far less than answering at each one.
        gather = {"fetch.min.bytes": 1 << 20, "fetch.wait.max.ms": int(period * 400)}
        self.consumer = kafka.consumer(
            group, **named, **gather, partition_assignment_strategy="range", heartbeat_interval_ms=500
        )
        self._resume, self._period, self._taken_at = resume, period, time.monotonic()
        self._moved = False
        self._held: list[Any] = []
        self.consumer.subscribe(list(topics), on_assign=self._note_move, on_revoke=self._note_move)

    def take(self) -> list[Any]:
        """What has arrived by the end of this period, in each partition's order. A busy worker does not wait."""
        wait = max(0.005, self._taken_at + self._period - time.monotonic())
        messages = self._held or self.consumer.consume(_BATCH_MESSAGES, wait)
        self._taken_at = time.monotonic()
        if self._moved:  # The batch may hold messages from partitions that are now another's.
            self.rewind()
            return []
        for message in messages:
            if message.error():
                raise KafkaException(message.error())
        count = max(1, bisect_right(list(accumulate(map(len, messages))), _BATCH_BYTES))
        self._held = messages[count:]
        return messages[:count]

    def rewind(self) -> None:
        self._moved, self._held = False, []
        places = [(assigned.topic, assigned.partition) for assigned in self.consumer.assignment()]
        offsets = self._resume(places)
        if places:
            self.consumer.assign([TopicPartition(*place, offsets.get(place, OFFSET_BEGINNING)) for place in places])

    def committed(self, places: list[Place]) -> dict[Place, int]:
        """Waits for any open transaction that would change them."""
        found = self.consumer.committed([TopicPartition(*place) for place in places], 3 * TIMEOUT) if places else []
        for partition in found:
            if partition.error:
                raise KafkaException(partition.error)
        return {(p.topic, p.partition): p.offset for p in found if p.offset >= 0}

    def commit(self, producer: Any, offsets: Mapping[Place, int]) -> None:
        """Commits the producer's transaction, and these offsets with it.

        While the group's coordinator is away, librdkafka can ignore its timeout and wait for good.
        So a thread makes that call, and is left behind once the broker will have aborted the transaction.
        """
        added: Future[None] = Future()
        group = self.consumer.consumer_group_metadata()

        def add() -> None:
            try:
                added.set_result(producer.send_offsets_to_transaction(_partitions_at(offsets), group, TIMEOUT))
            except Exception as error:
                added.set_exception(error)

        threading.Thread(target=add, daemon=True).start()
        try:
            added.result(TIMEOUT)
        except TimeoutError:
            raise KafkaException("the group's coordinator did not take a transaction's offsets in time") from None
        producer.commit_transaction(3 * TIMEOUT)

    def publish(self, offsets: Mapping[Place, int]) -> None:
        """For tools that watch a group's lag. The worker itself never reads these back."""
        self.consumer.commit(offsets=_partitions_at(offsets), asynchronous=True)

    def close(self) -> None:
        self.consumer.close()

    def _note_move(self, *_: object) -> None:
        self._moved = True


def offsets_after(messages: Sequence[Any]) -> dict[Place, int]:
    last = {(message.topic(), message.partition()): message for message in messages}
    return {place: message.offset() + 1 for place, message in last.items()}


def _partitions_at(offsets: Mapping[Place, int]) -> list[TopicPartition]:
    return [TopicPartition(*place, offset) for place, offset in offsets.items()]
