"""Speaks PostgreSQL's streaming replication protocol, on psycopg's binding of libpq.

psycopg has no interface for it. The SQL functions that read a slot decode the WAL again from the slot's restart point
on every call, which makes following a busy server slow and costly for it.
"""

import selectors
import struct
import threading
import time
from contextlib import suppress

import psycopg
from psycopg import pq, sql

from featurectl.compiler import times
from featurectl.sync.postgres.session import Connection

EPOCH = 946_684_800 * times.SECOND
"""The start of the year 2000, from which PostgreSQL counts."""
_DATA = ord("w")
_DATA_HEADER_BYTES = 25
_KEEPALIVE = struct.Struct("!xQq?")
_STATUS = struct.Struct("!cQQQq?")
_HEARTBEAT_SECONDS = 0.5
_SECONDS_TO_CLOSE = 1


class Stream:
    """The messages of one slot, from the place that was last confirmed. It owns its connection."""

    def __init__(self, connection: Connection, slot: str, publication: str) -> None:
        self._connection = connection
        self._wire = connection.pgconn
        self._confirmed = 0
        self.sent = 0
        """An LSN such that every commit that starts before it has been received."""
        start = sql.SQL("START_REPLICATION SLOT {} LOGICAL 0/0 (proto_version '1', publication_names {})")
        # The parser of replication commands knows no E'' strings, which psycopg would write for a backslash.
        names = sql.Identifier(publication).as_string(connection).replace("'", "''")
        result = self._wire.exec_(start.format(sql.Identifier(slot), sql.SQL(f"'{names}'")).as_bytes(connection))
        if result.status != pq.ExecStatus.COPY_BOTH:
            connection.close()
            raise psycopg.errors.error_from_result(result)
        self._wire.nonblocking = 0
        self._readable = selectors.DefaultSelector()
        self._readable.register(self._wire.socket, selectors.EVENT_READ)
        self._lock = threading.Lock()  # Only one thread at a time may use a connection of libpq's.
        self._is_closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="replication heartbeat", daemon=True)
        self._heart.start()

    def receive(self, seconds: float) -> bytes | None:
        """Returns the next message of `pgoutput`, or None after that long, or sooner if `sent` may have moved."""
        message = self._next()
        if not message and self._readable.select(seconds):
            message = self._next()
        while message:
            if message[0] == _DATA:
                return bytes(message[_DATA_HEADER_BYTES:])
            sent, _, _ = _KEEPALIVE.unpack(message)
            self.sent = max(self.sent, sent)
            message = self._next()
        return None

    def confirm(self, lsn: int) -> None:
        """Tells the server that it need never again send a commit that starts before this LSN."""
        self._confirmed = lsn
        self._send_status()

    def close(self) -> None:
        """Ends the stream in good order if that is quick, so that the slot has been moved and is free on return."""
        self._is_closed.set()
        self._heart.join()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        with suppress(psycopg.Error):
            self._wire.put_copy_end()
            while time.monotonic() < deadline and not self._has_ended():
                self._readable.select(0.05)
        self._readable.close()
        self._connection.close()

    def _next(self) -> memoryview | None:
        with self._lock:
            size, message = self._wire.get_copy_data(1)
            if size == 0:
                self._wire.consume_input()
                size, message = self._wire.get_copy_data(1)
            if size >= 0:
                return message if size else None
            result = self._wire.get_result()
        if result and result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        raise psycopg.OperationalError("the server has ended the stream of changes")

    def _has_ended(self) -> bool:
        self._wire.consume_input()
        while not self._wire.is_busy():
            result = self._wire.get_result()
            if result is None or result.status != pq.ExecStatus.COPY_OUT:
                return True
            while (size := self._wire.get_copy_data(1)[0]) > 0:
                pass
            if size == 0:
                break
        return False

    def _beat(self) -> None:
        """Keeps the server from giving up on us during a long commit."""
        while not self._is_closed.wait(_HEARTBEAT_SECONDS):
            self._send_status()

    def _send_status(self) -> None:
        with self._lock, suppress(psycopg.Error):  # `receive` finds the failure, and a slot may be behind its log.
            lsn = self._confirmed
            self._wire.put_copy_data(_STATUS.pack(b"r", max(self.sent, lsn), lsn, lsn, times.now() - EPOCH, False))
            self._wire.flush()
