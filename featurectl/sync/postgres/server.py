"""What a server must allow before any table of it can be followed, and how far its WAL has got."""

from contextlib import suppress
from typing import NamedTuple

from psycopg.errors import InsufficientPrivilege

from featurectl.platform.errors import InputError
from featurectl.sync.postgres.session import Connection, one_row, one_value, parse_lsn

_SERVER = """
    SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby, quote_ident(rolname) AS role,
        rolsuper OR rolreplication OR coalesce(pg_has_role(to_regrole('rds_replication'), 'member'), false) AS may
    FROM pg_roles WHERE rolname = session_user
"""
_IDENTITY = """
    SELECT concat(system_identifier, '/', oid) FROM pg_control_system(), pg_database WHERE datname = current_database()
"""
_NOW = """
    SELECT pg_current_wal_flush_lsn()::text AS flushed, pg_current_wal_insert_lsn()::text AS inserted,
        (extract(epoch FROM clock_timestamp()) * 1000000)::bigint AS time
"""


class Moment(NamedTuple):
    """A place in the WAL, and the time on the server's clock when it was the newest, in microseconds."""

    lsn: int
    time: int


def check_server(connection: Connection) -> None:
    """Raises an InputError, with the remedy, if the server or the role cannot do logical replication."""
    server = one_row(connection, _SERVER)
    if server.is_standby:
        raise InputError("the server is a standby", "give the primary's address in the setting `connections`")
    if server.wal_level != "logical":
        hint = "as a superuser, run `ALTER SYSTEM SET wal_level = logical;`, and then restart PostgreSQL"
        raise InputError(f"the server has wal_level={server.wal_level}, and following needs wal_level=logical", hint)
    if not server.may:
        hint = f"as a superuser, run `ALTER ROLE {server.role} REPLICATION;`"
        raise InputError(f"role {server.role} does not have the right of replication", hint)


def identity_of(connection: Connection) -> str:
    """Returns what tells this database from any other, even one of the same name at the same address."""
    return str(one_value(connection, _IDENTITY))


def now(connection: Connection) -> Moment:
    """Returns the end of the WAL that is on disk, which is all that replication sends."""
    row = one_row(connection, _NOW)
    return Moment(parse_lsn(row.flushed), row.time)


def after_every_commit(connection: Connection) -> Moment:
    """Returns a place that is past every commit so far, and that replication is sure to reach.

    Under `synchronous_commit=off` a commit is seen before it is on disk. An empty message, committed, flushes it.
    """
    row = one_row(connection, _NOW)
    lsn = row.flushed
    if row.inserted != row.flushed:
        with suppress(InsufficientPrivilege):
            lsn = one_value(connection, "SELECT pg_logical_emit_message(true, 'featurectl', '')::text")
    return Moment(parse_lsn(lsn), row.time)
