"""The online store on Redis."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis

from featurectl.errors import InputError, StoreError
from featurectl.online.store import Writes

_ROWS_PER_SEND = 500
_EXPIRE = "for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[1]) end"

# ARGV: the number of expected keys, their values, then a value and an expiry for each key that is written.
_SWAP = """
local checks = tonumber(ARGV[1])
for i = 1, checks do
  if (redis.call('GET', KEYS[i]) or '') ~= ARGV[1 + i] then return 0 end
end
for i = checks + 1, #KEYS do
  local value, expiry = ARGV[2 * i - checks], ARGV[2 * i - checks + 1]
  if value == '' then redis.call('DEL', KEYS[i])
  elseif expiry == '0' then redis.call('SET', KEYS[i], value)
  else redis.call('SET', KEYS[i], value, 'PX', expiry) end
end
return 1
"""


class RedisStore:
    """Talks through redis-py's connections directly: its client's bookkeeping costs more than a small lookup does."""

    def __init__(self, url: str, allow_eviction: bool) -> None:
        try:
            self._pool = redis.ConnectionPool.from_url(
                url, socket_connect_timeout=5, socket_timeout=60, socket_read_size=1 << 18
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
        # Two commands for many rows: a SET for each would cost more in Python than Redis spends on it.
        for start in range(0, len(writes.keys), _ROWS_PER_SEND):
            keys, values = (items[start : start + _ROWS_PER_SEND] for items in (writes.keys, writes.values))
            commands: list[tuple[Any, ...]] = [(b"MSET", *chain.from_iterable(zip(keys, values, strict=True)))]
            if writes.expiry:
                commands.append((b"EVAL", _EXPIRE, len(keys), *keys, _millis(writes)))
            self._send(commands)

    def swap(self, expected: Mapping[bytes, bytes], writes: Sequence[Writes]) -> bool:
        keys = [*expected, *(key for batch in writes for key in batch.keys)]
        values = [item for batch in writes for value in batch.values for item in (value, _millis(batch))]
        self._refuse_eviction(self._send([(b"INFO", b"memory")])[0])
        return bool(self._send([(b"EVAL", _SWAP, len(keys), *keys, len(expected), *expected.values(), *values)])[0])

    def drop(self, prefix: bytes) -> None:
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
        cursor = b""
        while cursor != b"0":
            cursor, keys = self._send([(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", 10_000)])[0]
            if keys:
                self._send([(b"UNLINK", *keys)])

    def close(self) -> None:
        while self._idle:
            self._idle.pop().disconnect()

    def _new_connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def _send(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            try:
                return self._exchange(self._idle.pop(), commands)
            except (IndexError, redis.ConnectionError):
                # No connection was idle, or the server had closed it. Every command here is safe to repeat.
                connection = self._new_connection()
                self._refuse_eviction(self._exchange(connection, [(b"INFO", b"memory")], keep=False)[0])
                return self._exchange(connection, commands)
        except redis.RedisError as error:
            hint = "check that Redis is running and has memory to spare, and the setting `online_url`"
            raise StoreError(f"the online store {self.name} failed: {error}", hint) from None

    def _exchange(self, connection: Any, commands: Sequence[tuple[Any, ...]], keep: bool = True) -> list[Any]:
        try:
            connection.send_packed_command(list(map(hiredis.pack_command, commands)), check_health=False)
            replies = [connection.read_response(disable_decoding=True) for _ in commands]
        except BaseException:
            connection.disconnect()  # Replies may be left unread.
            raise
        if keep:
            self._idle.append(connection)
        return replies

    def _refuse_eviction(self, info: bytes) -> None:
        policy = re.search(rb"maxmemory_policy:(\S+)", info)
        if policy and policy[1] != b"noeviction" and not self._allow_eviction:
            raise StoreError(
                f"the Redis at {self.name} can evict keys (maxmemory-policy {policy[1].decode()}), "
                "and an evicted row would read as a count of 0",
                "set its maxmemory-policy to noeviction, or accept the risk with FEATURECTL_ALLOW_EVICTION=true",
            )


def _millis(writes: Writes) -> int:
    return (writes.expiry or 0) // 1_000
