"""A Kafka cluster: its clients, its topics and its offsets."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec

from featurectl.errors import InputError, StoreError
from featurectl.settings import Settings

MAX_MESSAGE_BYTES = 8_000_000
TIMEOUT = 10
"""Seconds that a request may take. A transaction that a killed process left open is aborted after as long."""
Offsets = dict[int, int]
"""By partition. One that is left out is 0."""
_WAIT = {"request_timeout": TIMEOUT}
_ADMIN_IDLE_SECONDS = 1
_PASSING = (
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
)
_logger = logging.getLogger("featurectl.librdkafka")
_logger.disabled = True  # It logs every attempt to reconnect. Failures reach the user as errors instead.


class Kafka:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trouble = ""
        self._last_admin: tuple[Any, float] = None, float("-inf")

    def producer(self, **options: object) -> Any:
        defaults = {
            "enable.idempotence": True,
            "message.max.bytes": MAX_MESSAGE_BYTES,
            "compression.type": "lz4",
            "linger.ms": 1,
            "message.timeout.ms": TIMEOUT * 1_000,
            "allow.auto.create.topics": False,
        }
        return self._client(Producer, defaults, options)

    def transactional_producer(self, name: str, seconds: int = TIMEOUT) -> Any:
        """Taking the name aborts whatever its last holder left open."""
        # Starting over from the bootstrap servers leaves librdkafka waiting for a coordinator that it has let go of.
        options = {"transaction_timeout_ms": seconds * 1_000, "metadata_recovery_strategy": "none"}
        producer = self.producer(transactional_id=name, **options)
        producer.init_transactions(3 * TIMEOUT)
        return producer

    def consumer(self, group: str, **options: object) -> Any:
        defaults = {"fetch.wait.max.ms": 100, "fetch.queue.backoff.ms": 50, "session.timeout.ms": TIMEOUT * 1_000}
        needed = {
            "group.id": group,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "isolation.level": "read_committed",
        }
        return self._client(Consumer, defaults, needed | options)

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            cause = error.args[0].str() if isinstance(error.args[0], KafkaError) else str(error)
            raise self.failed(f"{cause} ({self._trouble})" if self._trouble else cause) from None

    def failed(self, cause: str) -> StoreError:
        return StoreError(
            self._settings.redact(f"Kafka at {self._settings.kafka_servers} failed: {cause}"),
            "check the settings `kafka_servers` and `kafka_options`; for local services, run `featurectl up`",
        )

    def brokers(self, timeout: float) -> int:
        return len(self._metadata(timeout).brokers)

    def topics(self) -> dict[str, int]:
        """Each topic's number of partitions."""
        return {name: len(topic.partitions) for name, topic in self._metadata(TIMEOUT).topics.items()}

    def create(self, topics: Mapping[str, tuple[int, Mapping[str, object]]]) -> None:
        """Each that is missing, with so many partitions and such a configuration."""
        existing = self.topics()
        wanted = [
            NewTopic(name, partitions, config={key: str(value) for key, value in config.items()})
            for name, (partitions, config) in topics.items()
            if name not in existing
        ]
        if wanted:
            self._ask(lambda admin: admin.create_topics(wanted, **_WAIT), KafkaError.TOPIC_ALREADY_EXISTS)
            deadline = time.monotonic() + TIMEOUT
            while not all(map(self.topics().get, topics)) and time.monotonic() < deadline:
                time.sleep(0.05)
            for topic in wanted:
                self.ends(topic.topic)  # A topic is listed before its leaders take messages. See `send`.

    def delete(self, topics: Sequence[str], groups: Sequence[str] = ()) -> None:
        if topics:
            self._ask(lambda admin: admin.delete_topics(list(topics), **_WAIT), KafkaError.UNKNOWN_TOPIC_OR_PART)
        if groups:
            harmless = KafkaError.GROUP_ID_NOT_FOUND, KafkaError.NON_EMPTY_GROUP
            self._ask(lambda admin: admin.delete_consumer_groups(list(groups), **_WAIT), *harmless)

    def trim(self, topic: str, before: Offsets) -> None:
        if partitions := [TopicPartition(topic, *item) for item in before.items()]:
            self._ask(lambda admin: admin.delete_records(partitions, **_WAIT))

    def describe(self, topic: str) -> tuple[str, int]:
        """Its id, which tells it from an earlier topic of the same name, and its number of partitions."""
        found = self._ask(lambda admin: admin.describe_topics(TopicCollection([topic]), **_WAIT))[topic]
        return str(found.topic_id), len(found.partitions)

    def retention(self, topic: str) -> int:
        """In milliseconds, or -1 for no limit."""
        [config] = self._ask(lambda admin: admin.describe_configs([ConfigResource("topic", topic)])).values()
        return int(config["retention.ms"].value)

    def beginnings(self, topic: str) -> Offsets:
        return self._offsets(topic, OffsetSpec.earliest())

    def ends(self, topic: str) -> Offsets:
        """Past every message sent so far, those of open transactions included."""
        return self._offsets(topic, OffsetSpec.latest())

    def committed(self, group: str, topic: str) -> Offsets:
        request = [ConsumerGroupTopicPartitions(group)]
        found = self._ask(lambda admin: admin.list_consumer_group_offsets(request, **_WAIT))[group]
        return {p.partition: p.offset for p in found.topic_partitions if p.topic == topic and p.offset >= 0}

    def expired(self, topic: str, read: Offsets) -> int:
        """How many messages after those offsets Kafka has deleted. One offset alone may be a transaction's marker."""
        gaps = [first - read.get(partition, first) for partition, first in self.beginnings(topic).items()]
        return sum(gap for gap in gaps if gap > 1)

    def members(self, group: str) -> int:
        found = self._ask(lambda admin: admin.describe_consumer_groups([group], **_WAIT), KafkaError.GROUP_ID_NOT_FOUND)
        return len(found[group].members) if found else 0

    def read(self, topic: str, start: Offsets, end: Offsets) -> Iterator[Any]:
        """The committed messages in that range. It waits for the transactions that are open within it."""
        unread = {partition for partition, offset in end.items() if offset > start.get(partition, 0)}
        if not unread:
            return
        options = {"enable.partition.eof": True, "fetch.wait.max.ms": 10}
        with self.failures(), closing(self.consumer("featurectl.reader", **options)) as consumer:
            consumer.assign([TopicPartition(topic, partition, start.get(partition, 0)) for partition in unread])
            while unread:
                message = consumer.poll(6 * TIMEOUT)
                if message is None:
                    raise self.failed(f"reading {topic} timed out")
                partition, error = message.partition(), message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if not error and message.offset() < end[partition]:
                    yield message
                if message.offset() + (not error) >= end[partition]:
                    unread.discard(partition)

    def waiting_since(self, topic: str, start: Offsets, end: Offsets) -> float | None:
        """When the oldest message in that range was sent, in epoch seconds. None if there is none.

        Offsets alone cannot tell, because the marker that ends a transaction takes one too.
        """
        firsts = (next(self.read(topic, start, {partition: offset}), None) for partition, offset in end.items())
        return min((first.timestamp()[1] / 1_000 for first in firsts if first is not None), default=None)

    def _metadata(self, timeout: float) -> Any:
        with self._admin() as admin:
            return admin.list_topics(timeout=timeout)

    def _offsets(self, topic: str, which: Any) -> Offsets:
        asked = {TopicPartition(topic, partition): which for partition in range(self.describe(topic)[1])}
        level = IsolationLevel.READ_UNCOMMITTED
        found = self._ask(lambda admin: admin.list_offsets(asked, isolation_level=level, **_WAIT))
        return {where.partition: answer.offset for where, answer in found.items()}

    def _ask(self, request: Callable[[Any], Mapping[Any, Any]], *harmless: int) -> dict[Any, Any]:
        """The answers, less those that are harmless errors."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            with self._admin() as admin:
                futures = request(admin)
                errors = [e for f in futures.values() if (e := f.exception()) and e.args[0].code() not in harmless]
                if not errors:
                    return {name: future.result() for name, future in futures.items() if not future.exception()}
                # A partition or a group that has just been made or moved has no leader for a moment.
                if errors[0].args[0].code() not in _PASSING or time.monotonic() > deadline:
                    raise errors[0]
            time.sleep(0.1)

    @contextmanager
    def _admin(self) -> Iterator[Any]:
        """Kept only while it is busy: once a broker has restarted, an old one's requests about groups time out."""
        admin, used_at = self._last_admin
        if time.monotonic() - used_at > _ADMIN_IDLE_SECONDS:
            admin = self._client(AdminClient, {}, {"allow.auto.create.topics": False})
        with self.failures():
            try:
                yield admin
            finally:
                admin.poll(0)
        self._last_admin, self._trouble = (admin, time.monotonic()), ""

    def _client(self, kind: Any, defaults: Mapping[str, object], needed: Mapping[str, object]) -> Any:
        """The user's options override `defaults`, but not `needed`."""
        settings = self._settings
        config = {"reconnect.backoff.max.ms": 1_000, **defaults, **settings.kafka_options}
        config |= {name.replace("_", "."): value for name, value in needed.items()}
        config |= {"bootstrap.servers": settings.kafka_servers, "error_cb": self._note, "logger": _logger}
        try:
            return kind(config)
        except KafkaException as error:
            raise InputError(
                settings.redact(f"the setting `kafka_options` is not valid: {error.args[0].str()}"),
                "its names and values are those of librdkafka's configuration",
            ) from None

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()


def send(producer: Any, messages: Iterable[Mapping[str, Any]]) -> list[tuple[str, int, int]]:
    """Waits until the brokers have them all. Returns the topic, partition and offset of each.

    A new leader may refuse a producer's first batch and take its second. librdkafka then reports the first as
    delivered, with no offset, though it is lost.
    """
    places: list[tuple[str, int, int]] = []
    errors: list[KafkaError] = []

    def report(error: KafkaError | None, message: Any) -> None:
        if error or message.offset() is None:
            errors.append(error or KafkaError(KafkaError._FAIL, f"a message for {message.topic()} was not confirmed"))
        else:
            places.append((message.topic(), message.partition(), message.offset()))

    sent = 0
    for sent, message in enumerate(messages, 1):
        while True:
            with suppress(BufferError):
                producer.produce(**message, on_delivery=report)
                break
            producer.poll(0.05)
        if sent % 100 == 0:
            producer.flush()
        if errors:
            break
    while len(places) + len(errors) < sent:
        producer.flush(0.05)
    if errors:
        raise KafkaException(errors[0])
    return places
