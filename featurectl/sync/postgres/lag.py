"""Says how far a log is behind its slot, and what that costs the server."""

from pydantic import ByteSize

from featurectl.compiler import times
from featurectl.sync.origin import Lag
from featurectl.sync.postgres import server, slots
from featurectl.sync.postgres.place import Place
from featurectl.sync.postgres.session import Connection
from featurectl.sync.postgres.slots import Slot, drop_statement

_MOST_BYTES = 1_000_000_000
"""How much WAL a slot may hold before that is a problem. It is what a server keeps anyway, by default."""
_MOST_UNREAD_BYTES = 50_000_000
_LONGEST_UNREAD = times.HOUR
"""With `_MOST_UNREAD_BYTES`, how far behind a slot may be while nobody reads it."""


def lag_of(connection: Connection, source: str, name: str, place: Place | None) -> Lag:
    """Returns the lag of the source whose slot has this name."""
    every = {slot.name: slot for slot in slots.all_slots(connection)}
    slot = every.pop(name, None)
    lag = Lag(problems=_unread(connection, [other for other in every.values() if other.held_bytes > _MOST_BYTES]))
    sync = f"`featurectl sync {source}`"
    if slot is None or slot.is_lost:
        if place:
            lag.problems.append(f"`{source}` has lost its replication slot, so changes are missing: run {sync}")
        return lag
    now = server.now(connection)
    lag.unit = "byte"
    lag.behind = max(now.lsn - max(slot.confirmed, place.lsn if place else 0), 0)
    lag.held_bytes = slot.held_bytes
    if place:
        lag.seconds = max(now.time - place.time, 0) / times.SECOND if lag.behind else 0
    holds = f"its replication slot {name} holds {_size(slot.held_bytes)} of WAL"
    lag.note = holds if slot.reader else f"{holds}, and nobody is following it"
    limit = slots.wal_limit(connection)
    is_late = lag.behind > _MOST_UNREAD_BYTES or (lag.seconds or 0) * times.SECOND > _LONGEST_UNREAD
    is_large = slot.held_bytes > min(_MOST_BYTES, limit // 2 if limit is not None else _MOST_BYTES)
    risk = "the server's disk is full" if limit is None else f"the server gives it up at {_size(limit)}"
    if slot.reader is None and (is_late or is_large):
        remedy = f"run `featurectl sync {source} --follow`, or remove the source and apply"
        lag.problems.append(f"source `{source}`: {lag.note}. That grows until {risk}: {remedy}")
    elif is_large:
        remedy = "if the lag is small, end the database's oldest open transaction; if not, see why sync is slow"
        lag.problems.append(f"source `{source}`: {holds}. That may grow until {risk}: {remedy}")
    return lag


def slot_notices(connection: Connection, name: str) -> list[str]:
    """Returns what a user must know of a slot that has just been made, and of any idle one of a source of that name."""
    limit = slots.wal_limit(connection)
    notice = (
        f"made the replication slot {name}. PostgreSQL now keeps its WAL until it is synced, so keep "
        "`featurectl sync --follow` running, or sync often. The slot goes when the source is removed. "
    )
    if limit is None:
        notice += "Nothing limits that WAL, which can fill the server's disk: set `max_slot_wal_keep_size`"
    else:
        notice += f"Beyond {_size(limit)}, its `max_slot_wal_keep_size`, the next sync takes a new snapshot"
    stem = name.rpartition("_")[0]
    namesakes = [one for one in slots.all_slots(connection) if one.name.rpartition("_")[0] == stem and one.name != name]
    return [notice, *_unread(connection, namesakes)]


def _unread(connection: Connection, others: list[Slot]) -> list[str]:
    """Describes each of these slots that nobody is reading. A project that was deleted cannot speak for its own."""
    return [
        f"the replication slot {slot.name}, of another source or project, holds {_size(slot.held_bytes)} of WAL, and "
        f"nobody is following it: sync that one, or if it is gone run {drop_statement(slot.name)}"
        for slot in others
        if slot.reader is None and slot.database == connection.info.dbname
    ]


def _size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")
