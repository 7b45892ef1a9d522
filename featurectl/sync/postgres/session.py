"""Connects to a user's database, with settings under which a value always has the same text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row

from featurectl.platform.errors import InputError, StoreError, first_line
from featurectl.platform.settings import check_url

Connection: TypeAlias = psycopg.Connection[Any]

_OLDEST_VERSION = 13
_DEFAULT_OPTIONS = {"connect_timeout": "10", "keepalives_idle": "30", "fallback_application_name": "featurectl"}
_SETTINGS = {
    "DateStyle": "ISO, YMD",
    "TimeZone": "UTC",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "row_security": "off",  # A policy that would hide rows is then an error.
    "synchronous_commit": "local",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "tcp_keepalives_idle": "30",  # So that the server frees the lock of a machine that has died.
    "tcp_keepalives_interval": "10",
}
# The join leaves out those that an older server does not have.
_SET = """
    SELECT set_config(name, value, false)
    FROM unnest(%s::text[], %s::text[]) AS given (name, value) JOIN pg_settings USING (name)
"""


class Database:
    """The database at one entry of the setting `connections`."""

    def __init__(self, address: str, entry: str) -> None:
        self._setting = f"`{entry}` in the setting `connections`"
        if "://" in address:
            check_url(address, at_signs=0)
        try:
            given = conninfo_to_dict(re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", address))
        except psycopg.Error:  # Its message may quote the password.
            hint = 'write "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"'
            raise InputError(f"{self._setting} is not an address of PostgreSQL", hint) from None
        self._options: dict[str, Any] = _DEFAULT_OPTIONS | given | {"client_encoding": "UTF8"}

    def connect(self) -> Connection:
        """Returns a connection for SQL, which commits each statement."""
        return self._connect()

    def connect_for_replication(self) -> Connection:
        """Returns a connection that also takes the commands of replication. Those allow no bound parameters."""
        try:
            return self._connect(replication="database", cursor_factory=psycopg.ClientCursor, prepare_threshold=None)
        except psycopg.OperationalError as error:
            hint = f"check that `max_wal_senders` has room, and that {self._setting} names the server and not a pooler"
            raise StoreError(f"PostgreSQL refused a connection for replication: {first_line(error)}", hint) from None

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Turns the driver's errors into StoreErrors."""
        try:
            yield
        except psycopg.Error as error:
            hint = f"check {self._setting}, and that the server is running. Then sync again"
            raise StoreError(f"PostgreSQL failed: {first_line(error)}", hint) from None

    def _connect(self, **options: Any) -> Connection:
        connection = psycopg.connect(autocommit=True, row_factory=namedtuple_row, **(self._options | options))
        try:
            version = connection.info.server_version // 10_000
            if version < _OLDEST_VERSION:
                hint = f"upgrade it to {_OLDEST_VERSION} or later, or read the table `from sql`"
                raise InputError(f"PostgreSQL {version} is too old to follow", hint)
            connection.execute(_SET, [list(_SETTINGS), list(_SETTINGS.values())])
        except BaseException:
            connection.close()
            raise
        return connection


def one_row(connection: Connection, query: Any, parameters: Any = None) -> Any:
    """Returns the first row of a query, or None if it has none."""
    return connection.execute(query, parameters).fetchone()


def one_value(connection: Connection, query: Any, parameters: Any = None) -> Any:
    """Returns the result of a query that has one row and one column."""
    return one_row(connection, query, parameters)[0]


def parse_lsn(text: str) -> int:
    """Returns an LSN, which is a place in the server's write-ahead log (WAL), as a count of bytes."""
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def format_lsn(lsn: int) -> str:
    """Returns an LSN as PostgreSQL writes it."""
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
