"""All that streaming needs of one project."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from featurectl.compiler.plan import Source
from featurectl.errors import NotFoundError, suggest
from featurectl.online.generations import Generations
from featurectl.registry.jobs import JobRecords
from featurectl.registry.versions import Registry
from featurectl.streaming.kafka.cluster import MAX_MESSAGE_BYTES, Kafka
from featurectl.streaming.names import Names
from featurectl.workspace import Workspace

if TYPE_CHECKING:
    from featurectl.offline.catalog import Logs

_DAY_MS = 86_400_000
FOREVER = -1


def topic_config(days: int) -> dict[str, object]:
    retention = FOREVER if days == FOREVER else days * _DAY_MS
    return {"retention.ms": retention, "cleanup.policy": "delete", "max.message.bytes": MAX_MESSAGE_BYTES}


class Stream:
    def __init__(
        self, workspace: Workspace, registry: Registry, logs: "Logs", generations: Generations, namespace: str
    ) -> None:
        self.workspace, self.registry, self.logs, self.generations = workspace, registry, logs, generations
        self.settings = workspace.settings
        self.is_local = not workspace.own_settings.kafka_servers
        """The broker is the one that `featurectl up` runs."""
        self.kafka = Kafka(self.settings)
        self.names = Names(namespace)
        self.jobs = JobRecords(registry.database)

    @cached_property
    def producer(self) -> Any:
        return self.kafka.producer()

    def create_topics(self, sources: Iterable[Source]) -> None:
        """A source's own topic is made only on the local broker. Elsewhere a missing one is more likely a slip."""
        existing, partitions = self.kafka.topics(), self.settings.partitions
        wanted: dict[str, tuple[int, dict[str, object]]] = {}
        for source in sources:
            names, topic = self.names.of_source(source), str(source.topic)
            if topic not in existing and not self.is_local:
                others = [name for name in existing if not name.startswith(("__", "featurectl."))]
                hint = f"create it; {suggest(topic, others, 'topics')}"
                raise NotFoundError(f"source `{source.name}`: Kafka has no topic `{topic}`", hint)
            wanted[topic] = partitions, {}
            # Nothing else holds these events until they are archived, so the archiver trims them, not the clock.
            wanted |= {names.log: (partitions, topic_config(FOREVER)), names.pushes: (1, topic_config(FOREVER))}
            wanted[names.rejects] = 1, topic_config(30)
        self.kafka.create(wanted)
