"""The online store on Redis."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import urlsplit

import hiredis
import redis

from featurectl.errors import InputError, StoreError
from featurectl.online.store import Writes

_Command = tuple[Any, ...]
_Result = TypeVar("_Result")
_ROWS_PER_SEND = 500
_EXPIRE = "for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[1]) end"


class RedisStore:
    """Talks through redis-py's connections directly: its client's bookkeeping costs more than a small lookup does."""

    def __init__(self, url: str, allow_eviction: bool, timeout: float = 60) -> None:
        try:
            self._pool = redis.ConnectionPool.from_url(
                url, socket_connect_timeout=min(5, timeout), socket_timeout=timeout, socket_read_size=1 << 18
            )
            self._new_connection()
        except (ValueError, TypeError):
            raise InputError("the setting `online_url` is not a valid Redis URL", "use redis://HOST:PORT/DB") from None
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._allow_eviction = allow_eviction
        self._idle: list[Any] = []
        self._pid = os.getpid()

    def read(self, keys: Sequence[bytes]) -> list[bytes]:
        return [value or b"" for value in self._send([(b"MGET", *keys)])[0]] if keys else []

    def write(self, writes: Writes) -> None:
        for commands in _commands(writes):
            self._send(commands)

    def swap(self, expected: Mapping[bytes, bytes], writes: Sequence[Writes]) -> bool:
        """A transaction, because a script would have Redis copy and hash every value."""
        commands = [command for batch in writes for some in _commands(batch) for command in some]
        watch = [(b"WATCH", *expected), (b"MGET", *expected)] if expected else []

        def attempt(connection: Any) -> bool:
            info, *watched = _exchange(connection, [(b"INFO", b"memory"), *watch])
            self._refuse_eviction(info)
            if watched and [value or b"" for value in watched[1]] != list(expected.values()):
                _exchange(connection, [(b"UNWATCH",)])
                return False
            results = _exchange(connection, [(b"MULTI",), *commands, (b"EXEC",)])[-1]
            for error in (result for result in results or () if isinstance(result, Exception)):
                raise error
            return results is not None

        return self._with_connection(attempt)

    def drop(self, prefix: bytes) -> None:
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
        cursor = b""
        while cursor != b"0":
            cursor, keys = self._send([(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", 10_000)])[0]
            if keys:
                self._send([(b"UNLINK", *keys)])

    def scrub(self) -> str | None:
        return f"The old rows, in any snapshot or append-only file of {self.name}, until Redis next rewrites it."

    def close(self) -> None:
        while self._idle:
            self._idle.pop().disconnect()

    def _new_connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def _send(self, commands: Sequence[_Command]) -> list[Any]:
        return self._with_connection(lambda connection: _exchange(connection, commands))

    def _with_connection(self, work: Callable[[Any], _Result]) -> _Result:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            try:
                return self._lend(self._idle.pop(), work)
            except (IndexError, redis.ConnectionError):
                # No connection was idle, or the server had closed it. All work here is safe to repeat.
                connection = self._new_connection()
                self._refuse_eviction(_exchange(connection, [(b"INFO", b"memory")])[0])
                return self._lend(connection, work)
        except redis.RedisError as error:
            hint = (
                "check that Redis is running and has memory to spare, and the setting `online_url`; "
                "for local services, run `featurectl up`"
            )
            raise StoreError(f"the online store {self.name} failed: {error}", hint) from None

    def _lend(self, connection: Any, work: Callable[[Any], _Result]) -> _Result:
        try:
            result = work(connection)
        except BaseException:
            connection.disconnect()  # Replies may be left unread.
            raise
        self._idle.append(connection)
        return result

    def _refuse_eviction(self, info: bytes) -> None:
        policy = re.search(rb"maxmemory_policy:(\S+)", info)
        if policy and policy[1] != b"noeviction" and not self._allow_eviction:
            raise StoreError(
                f"the Redis at {self.name} can evict keys (maxmemory-policy {policy[1].decode()}), "
                "and an evicted row would read as a count of 0",
                "set its maxmemory-policy to noeviction, or accept the risk with FEATURECTL_ALLOW_EVICTION=true",
            )


def _exchange(connection: Any, commands: Sequence[_Command]) -> list[Any]:
    connection.send_packed_command(list(map(hiredis.pack_command, commands)), check_health=False)
    return [connection.read_response(disable_decoding=True) for _ in commands]


def _commands(writes: Writes) -> Iterator[list[_Command]]:
    """A few commands for many rows: a SET for each would cost more in Python than Redis spends on it."""
    for start in range(0, len(writes.keys), _ROWS_PER_SEND):
        keys, values = (items[start : start + _ROWS_PER_SEND] for items in (writes.keys, writes.values))
        commands: list[_Command] = [(b"MSET", *chain.from_iterable(zip(keys, values, strict=True)))]
        if writes.expiry:
            commands.append((b"EVAL", _EXPIRE, len(keys), *keys, writes.expiry // 1_000))
        if not all(values):
            commands.append((b"DEL", *(key for key, value in zip(keys, values, strict=True) if not value)))
        yield commands
