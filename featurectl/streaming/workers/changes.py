"""What the Kafka gate makes of a batch of Debezium's messages.

The partitions' messages are merged into the order of their commits. A batch is cut short before a message that does not
fit the declaration, where the gate stops, and on both sides of a TRUNCATE, which is a batch of its own.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from featurectl.compiler.origins import ORIGIN_KINDS
from featurectl.compiler.plan import Source
from featurectl.eventlog import versions
from featurectl.eventlog.duck import Duck
from featurectl.formats.convert import Problem
from featurectl.formats.messages import debezium
from featurectl.formats.messages.debezium import DELETE, TRUNCATE, Change, Commit, Misfit, Reading, typed_columns
from featurectl.formats.messages.incoming import Decoder
from featurectl.platform.errors import InputError
from featurectl.streaming.gate_position import Reaches
from featurectl.streaming.kafka.cluster import Offsets
from featurectl.streaming.stream import Stream
from featurectl.streaming.workers.change_versions import Checked, versions_of
from featurectl.streaming.workers.pending import Pending
from featurectl.streaming.workers.replays import NEVER, Progress

MOST_DELETES = 200_000
"""A TRUNCATE deletes at most this many rows in one transaction, and is then read again."""
_FIRST_SPAN = 16
_LONGEST_SPAN = 4_096


class _Read(NamedTuple):
    message: Any
    reading: Reading


class _Stop(NamedTuple):
    partition: int
    error: InputError


class Taken(NamedTuple):
    """What a batch gives."""

    checked: Checked
    messages: list[Any]
    """The message that each of the checked rows came from."""
    unreadable: list[tuple[Any, Problem]]


def has_changes(source: Source) -> bool:
    """Returns whether the source's topic has a database's changes, and not events."""
    return source.origin.is_streamed and ORIGIN_KINDS[source.origin.kind].needs_key


class Changes:
    """Follows one table's topic, from where the gates had got to. After a batch that it cuts short, it is spent."""

    def __init__(self, stream: Stream, source: Source, duck: Duck, decoder: Decoder, reaches: Reaches) -> None:
        self._kafka = stream.kafka
        self._source = source
        self._topic = source.origin.address
        self._duck = duck
        self._decoder = decoder
        own = {partition: reach for (topic, partition), reach in reaches.items() if topic == self._topic}
        self._progress = {partition: Progress.parsed(reach.progress) for partition, reach in own.items()}
        self._offsets = {partition: reach.offset for partition, reach in own.items()}
        self._snapshots = {partition: reach.snapshots for partition, reach in own.items()}
        self._deleted_keys: dict[Commit, dict[str, Any]] = {}
        """The keys that the last batch with deletes has deleted, in case the other half of a change of key follows."""
        self._seen_at: dict[str, tuple[int, int]] = {}
        """For some columns, the `Commit.order` of a change that is known to have them."""
        self.pending = Pending(stream, source)
        self._unread: Offsets = {}
        """The first offset that the latest batch has left unread, in each partition that has one."""
        self._stopped: _Stop | None = None

    def take(self, messages: Sequence[Any]) -> Taken:
        """Returns the versions that the messages give, up to where the batch must be cut."""
        self.pending.follow_log()
        batch = self._in_commit_order(messages)
        first = batch[0].reading
        if isinstance(first, Change) and self._is_new_truncate(first):
            return self._truncate(batch, first)
        batch = self._cut(batch, self._first_obstacle(batch))
        reads = list(self._new_changes(batch))
        changes = [change for _, change in reads]
        self._pair_changes_of_key(changes)
        typed, problems, _ = typed_columns(self._source, [change.values for change in changes])
        checked = versions_of(self._duck, self.pending, changes, typed, problems)
        unreadable = [(message, reading) for message, reading in batch if isinstance(reading, Problem)]
        return Taken(checked, [message for message, _ in reads], unreadable)

    def held_back(self, before: Reaches, after: Reaches) -> Reaches:
        """Returns the reaches to commit with the latest batch, given those before it and those at its very end."""
        reaches = dict(after)
        for partition, progress in self._progress.items():
            place = (self._topic, partition)
            offset = self._unread.get(partition, after[place].offset)
            fault = before[place].fault if offset == before[place].offset else ""
            if self._stopped and self._stopped.partition == partition:
                fault = f"{self._stopped.error.message}: {self._stopped.error.hint}"
            reaches[place] = replace(
                after[place],
                offset=offset,
                progress=progress.dumped(),
                fault=fault,
                snapshots=self._snapshots[partition],
            )
            self._offsets[partition] = offset
        return reaches

    def committed(self, sent: Offsets) -> bool:
        """Notes how far into the log's topic the latest batch reaches, and returns whether all of it was taken.

        Raises an InputError if the stream cannot go on.
        """
        self.pending.sent(sent)
        if self._stopped:
            raise self._stopped.error
        return not self._unread

    # Where a batch ends

    def _in_commit_order(self, messages: Sequence[Any]) -> list[_Read]:
        """Reads the messages, and merges their partitions. Each partition keeps its own order."""
        by_partition: dict[int, list[_Read]] = {}
        for read in self._read(messages):
            by_partition.setdefault(read.message.partition(), []).append(read)

        def order(read: _Read) -> tuple[int, int]:
            return read.reading.commit.order if isinstance(read.reading, Change) else NEVER

        return list(heapq.merge(*by_partition.values(), key=order))

    def _first_obstacle(self, batch: Sequence[_Read]) -> int:
        """Returns the index of the first TRUNCATE or misfit, or the batch's length. A misfit stops the stream."""
        rows = [reading.values if isinstance(reading, Change) else {} for _, reading in batch]
        _, _, misfits = typed_columns(self._source, rows)
        for index, (message, reading) in enumerate(batch):
            misfit = reading if isinstance(reading, Misfit) else misfits.get(index)
            if isinstance(reading, Change):
                if self._is_new_truncate(reading):
                    return index
                if self._progress[message.partition()].has_had(reading):
                    continue
                lost = (one for name, one in reading.absent.items() if not self._comes_later(name, reading))
                misfit = next(lost, misfit)
            if misfit:
                place = f"offset {message.offset()} of topic {self._topic}, partition {message.partition()}"
                error = InputError(
                    f"source `{self._source.name}` has stopped at {place}: {misfit.cause}", misfit.remedy
                )
                self._stopped = _Stop(message.partition(), error)
                return index
        return len(batch)

    def _cut(self, batch: list[_Read], length: int) -> list[_Read]:
        self._unread = {message.partition(): message.offset() for message, _ in reversed(batch[length:])}
        return batch[:length]

    def _comes_later(self, name: str, change: Change) -> bool:
        """Returns whether the table gained a column after this change, which is then rightly null in it."""
        if self._seen_at.get(name, NEVER) < change.commit.order:
            for partition, end in self._kafka.ends(self._topic).items():
                rows = (one for one in self._backwards(partition, end) if one.operation not in (DELETE, TRUNCATE))
                newest = next(rows, None)
                if newest and name not in newest.absent:
                    self._seen_at[name] = max(newest.commit.order, self._seen_at.get(name, NEVER))
        return self._seen_at.get(name, NEVER) >= change.commit.order

    # What a batch gives

    def _new_changes(self, batch: Sequence[_Read]) -> Iterator[tuple[Any, Change]]:
        """Yields each change that has not come before, and any delete that it implies, with its message."""
        truncated = self._truncated
        for message, change in batch:
            progress = self._progress[message.partition()]
            if not isinstance(change, Change) or change.operation == TRUNCATE or progress.has_had(change):
                continue
            if progress.begins_later_snapshot(change):
                self._snapshots[message.partition()] += 1
            progress.note(change)
            if change.operation == debezium.UPDATE and change.old_key:
                yield message, Change(DELETE, change.commit, change.old_key)
            yield message, change
            if change.commit.order < truncated:  # A TRUNCATE in another partition has overtaken it.
                key = {name: change.values.get(name) for name in self._source.key}
                yield message, Change(DELETE, Commit(truncated[0], 0, 0), key)

    def _pair_changes_of_key(self, changes: Sequence[Change]) -> None:
        """Gives a new row the key of the one that was deleted at its very position, if no header has named that."""
        deleted = {one.commit: one.values for one in changes if one.operation == DELETE and one.commit.position}
        known = self._deleted_keys | deleted
        for change in changes:
            if change.operation == debezium.CREATE and not change.old_key:
                change.old_key = known.get(change.commit)
        self._deleted_keys = deleted or self._deleted_keys

    @property
    def _truncated(self) -> tuple[int, int]:
        return max(progress.truncated for progress in self._progress.values())

    def _is_new_truncate(self, change: Change) -> bool:
        """A TRUNCATE has no key, so it may come again in another partition."""
        return change.operation == TRUNCATE and change.commit.order > self._truncated

    def _truncate(self, batch: list[_Read], truncate: Change) -> Taken:
        """Deletes the rows that there are, but for those whose later changes have overtaken it in other partitions."""
        message = batch[0].message
        later = []
        for partition in self._offsets.keys() - {message.partition()}:
            for change in self._backwards(partition, self._offsets[partition]):
                if change.commit.order <= truncate.commit.order:
                    break
                later.append({name: change.values.get(name) for name in self._source.key})
        spared, _, _ = typed_columns(self._source, later)
        pending = self.pending
        keys = versions.current_rows(self._duck, pending.log, pending.events, pa.table(spared), MOST_DELETES)
        is_finished = keys.num_rows < MOST_DELETES
        self._cut(batch, 1 if is_finished else 0)
        if is_finished:
            self._progress[message.partition()].truncated = truncate.commit.order
        deletes = [Change(DELETE, truncate.commit, key) for key in keys.to_pylist()]
        typed, problems, _ = typed_columns(self._source, [delete.values for delete in deletes])
        return Taken(versions_of(self._duck, pending, deletes, typed, problems), [message] * len(deletes), [])

    # Reading the topic

    def _read(self, messages: Sequence[Any]) -> list[_Read]:
        return list(map(_Read, messages, debezium.read_changes(self._decoder, self._source, messages)))

    def _backwards(self, partition: int, end: int) -> Iterator[Change]:
        """Yields a partition's changes from before that offset, the last first."""
        first = self._kafka.beginnings(self._topic)[partition]
        span = _FIRST_SPAN
        while end > first:
            start = max(first, end - span)
            messages = list(self._kafka.read(self._topic, {partition: start}, {partition: end}))
            yield from (reading for _, reading in reversed(self._read(messages)) if isinstance(reading, Change))
            end = start
            span = min(4 * span, _LONGEST_SPAN)
