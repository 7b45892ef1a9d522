"""A gate's position: how far it has got in each partition, and what it has missed on the way."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from featurectl.streaming.kafka.cluster import Offsets, Place


@dataclass(frozen=True)
class Reach:
    """How far the gates have got in one partition. The counts only ever grow."""

    topic_id: str
    offset: int
    expired: int = 0
    """How many offsets Kafka deleted before a gate had read them."""
    breaks: int = 0
    """How often the topic was made anew or cut short, which loses an unknown number of messages."""
    progress: str = ""
    """How far a topic of a database's changes has got in that database's history, as the gate has written it."""
    fault: str = ""
    """Why the gate cannot go on from this offset, and the remedy."""
    snapshots: int = 0
    """How often a topic of a database's changes has started over with a snapshot, which lacks the deletes before it."""

    def settled(self, first: "Reach", end: int) -> "Reach":
        """Returns this reach at the nearest offset that its partition still has, and counts what that passes over.

        The partition now runs from `first` to `end`.
        """
        reach = self
        if reach.topic_id != first.topic_id:
            reach = Reach(first.topic_id, 0, reach.expired, reach.breaks + 1, snapshots=reach.snapshots)
        if reach.offset > end:
            return replace(reach, offset=end, breaks=reach.breaks + 1)
        if reach.offset < first.offset:
            return replace(reach, offset=first.offset, expired=reach.expired + first.offset - reach.offset)
        return reach


Reaches = dict[Place, Reach]
_NOTHING_ACCEPTED = Reach("", 0)


@dataclass(frozen=True)
class Position:
    """A reach for each partition that the gates read, and one for the log's topic, of which only the id matters."""

    reaches: Reaches
    accepted: Reaches
    """The counts of these reaches are the losses that the user has accepted."""

    def offsets(self, topic: str) -> Offsets:
        return {partition: reach.offset for (name, partition), reach in self.reaches.items() if name == topic}

    def expired(self, topic: str) -> int:
        """Returns how many messages expired unread, less those whose loss has been accepted."""
        return sum(max(0, reach.expired - accepted.expired) for reach, accepted in self._with_accepted(topic))

    def losses(self) -> list[str]:
        """Describes each loss that has not been accepted."""
        found = []
        for topic in dict.fromkeys(name for name, _ in self.reaches):
            expired = self.expired(topic)
            if expired:
                found.append(f"{expired:,} messages of topic {topic} expired before the gate read them")
            if any(reach.breaks > accepted.breaks for reach, accepted in self._with_accepted(topic)):
                found.append(f"topic {topic} was made anew or cut short, and what it still held for us is lost")
            if any(reach.snapshots > accepted.snapshots for reach, accepted in self._with_accepted(topic)):
                found.append(f"topic {topic} has a new snapshot, so rows that were deleted before it may still count")
        return found

    def faults(self) -> list[str]:
        """Describes each message that the gate has stopped at, with the remedy."""
        return [reach.fault for reach in self.reaches.values() if reach.fault]

    def _with_accepted(self, topic: str) -> list[tuple[Reach, Reach]]:
        """Returns each of the topic's reaches, with what has been accepted in that partition."""
        return [
            (reach, self.accepted.get((name, partition), _NOTHING_ACCEPTED))
            for (name, partition), reach in self.reaches.items()
            if name == topic
        ]


def dump_reaches(reaches: Mapping[Place, Reach]) -> list[list[Any]]:
    """Returns the reaches as they are stored in JSON: a row of topic, partition and fields for each.

    The last three fields are left out where all are empty, as they are in any topic of events.
    """
    rows = [[*place, *astuple(reach)] for place, reach in reaches.items()]
    return [row if any(row[-3:]) else row[:-3] for row in rows]


def parse_reaches(rows: Iterable[list[Any]]) -> Reaches:
    """Reads what `dump_reaches` returned."""
    return {(topic, partition): Reach(*fields) for topic, partition, *fields in rows}
