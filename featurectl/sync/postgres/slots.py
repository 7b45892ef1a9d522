"""A source's *replication slot*, for which the server keeps its WAL until the log has the changes in it."""

import hashlib
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from psycopg.errors import InsufficientPrivilege, UndefinedObject

from featurectl.compiler.plan import Source
from featurectl.platform.errors import InputError, StoreError
from featurectl.sync.postgres.session import Connection, format_lsn, one_row, one_value

NAME_PATTERN = r"featurectl_\w*_[0-9a-f]{12}"
"""What every name that `slot_name` gives looks like."""
_SLOTS = """
    SELECT slot_name::text AS name, database::text, coalesce(confirmed_flush_lsn - '0/0', 0)::bigint AS confirmed,
        active_pid AS reader, greatest(pg_current_wal_lsn() - restart_lsn, 0)::bigint AS held_bytes,
        wal_status IS NOT DISTINCT FROM 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS is_lost
    FROM pg_replication_slots s WHERE starts_with(slot_name, %s) AND NOT temporary ORDER BY 1
"""
_ROOM = """
    SELECT current_setting('max_replication_slots')::int AS most_slots,
        current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS slots,
        current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication) AS senders,
        ARRAY(SELECT slot_name::text FROM pg_replication_slots WHERE NOT active ORDER BY 1) AS idle
"""
_LIMIT = "SELECT nullif(setting::bigint, -1) << 20 FROM pg_settings WHERE name = 'max_slot_wal_keep_size'"
_SECONDS_TO_END = 10
_SEGMENT_BYTES = 16 << 20


@dataclass(frozen=True)
class Slot:
    """A slot as it was when it was looked up."""

    name: str
    database: str
    confirmed: int
    """The LSN before which it will send no more commits."""
    reader: int | None
    """The id of the server's process that is using it."""
    held_bytes: int
    is_lost: bool
    """Whether the server has removed WAL that it needed."""


def slot_name(source: Source, namespace: str, home: str) -> str:
    """Returns the name of the slot, and of the publication, of this source in this copy of this project."""
    origin = source.origin
    owner = repr((namespace, home, source.name, origin.address, origin.via))
    legible = re.sub(r"[^a-z0-9]", "_", source.name.lower())[:24]
    return f"featurectl_{legible}_{hashlib.sha256(owner.encode()).hexdigest()[:12]}"


def all_slots(connection: Connection, prefix: str = "featurectl_") -> list[Slot]:
    """Returns the slots of every project on the server, or those whose names start so."""
    return [Slot(*row) for row in connection.execute(_SLOTS, [prefix])]


def find_slot(connection: Connection, name: str) -> Slot | None:
    """Returns the slot of this name, or None."""
    return next((slot for slot in all_slots(connection, name) if slot.name == name), None)


def wal_limit(connection: Connection) -> int | None:
    """Returns how many bytes of WAL the server keeps for a slot at most, or None if there is no limit."""
    limit: int | None = one_value(connection, _LIMIT)
    return limit


def has_room(connection: Connection) -> bool:
    """Returns whether the server can take one more slot, with a connection for it."""
    room = one_row(connection, _ROOM)
    return bool(room.slots > 0 and room.senders > 0)


def require_free_slot(connection: Connection) -> None:
    """Raises an InputError, with the remedy, if the server has as many slots as it allows."""
    room = one_row(connection, _ROOM)
    if room.slots > 0:
        return
    hint = f"run `ALTER SYSTEM SET max_replication_slots = {room.most_slots + 10};`, and then restart PostgreSQL"
    if room.idle:
        hint += f". Or drop one that is no longer needed, of {', '.join(room.idle)}: {drop_statement('NAME')}"
    raise InputError(f"the server has no free replication slot: it allows {room.most_slots}", hint)


def drop_statement(name: str) -> str:
    """Returns the SQL that drops a slot, for a message."""
    return f"`SELECT pg_drop_replication_slot('{name}');`"


def end_reader(connection: Connection, name: str) -> None:
    """Ends whichever process of the server is using a slot of ours, and waits until the slot is free."""
    deadline = time.monotonic() + _SECONDS_TO_END
    while (slot := find_slot(connection, name)) and slot.reader:
        if time.monotonic() > deadline:
            hint = f"stop what is reading it, or as a superuser run `SELECT pg_terminate_backend({slot.reader});`"
            raise StoreError(f"the replication slot {name} is in use", hint)
        with suppress(InsufficientPrivilege):
            connection.execute("SELECT pg_terminate_backend(%s::int)", [slot.reader])
        time.sleep(0.02)


def drop_slot(connection: Connection, name: str) -> None:
    """Drops a slot of ours, if it exists, even while it is being read."""
    end_reader(connection, name)
    if find_slot(connection, name):
        with suppress(UndefinedObject):  # Another process has just done so.
            connection.execute("SELECT pg_drop_replication_slot(%s)", [name])


def advance_slot(connection: Connection, name: str, lsn: int) -> None:
    """Moves a slot forward without decoding the changes on the way, which may not be possible."""
    end_reader(connection, name)
    connection.execute("SELECT pg_replication_slot_advance(%s, %s::pg_lsn)", [name, format_lsn(lsn)])


def shed_wal(connection: Connection, name: str) -> None:
    """Has a slot let go of the WAL before what it has confirmed.

    Each confirmation moves its restart point by one step only, so one sync would leave it holding all that it has read.
    """
    slot = find_slot(connection, name)
    if slot and slot.held_bytes > _SEGMENT_BYTES and not slot.is_lost:
        advance_slot(connection, name, slot.confirmed)
