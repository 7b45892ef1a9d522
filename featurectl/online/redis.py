"""The online store on Redis."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any
from urllib.parse import urlsplit

from featurectl.online.connections import Command, RedisServer, exchange, life_of, starting_with
from featurectl.online.store import OnlineStore, Writes
from featurectl.settings import check_url

_ROWS_PER_SEND = 500
_EXPIRE = "for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[1]) end"


class RedisStore(OnlineStore):
    """One server or a cluster, which it learns when it is first used."""

    def __init__(self, url: str, allow_eviction: bool, timeout: float = 60) -> None:
        check_url(url, len(url))
        self._seeds = [RedisServer(one, allow_eviction, timeout) for one in _node_urls(url)]
        self.name = self._seeds[0].name

    @cached_property
    def _store(self) -> OnlineStore:
        if len(self._seeds) == 1 and b"cluster_enabled:1" not in self._seeds[0].ask((b"INFO", b"cluster"))[0]:
            return _OneServer(self._seeds[0])
        from featurectl.online.cluster import ClusterStore

        return ClusterStore(self._seeds)

    def read(self, keys: Sequence[bytes]) -> list[bytes]:
        return self._store.read(keys)

    def read_under(self, records: Sequence[bytes], keys: Sequence[bytes]) -> list[bytes]:
        return self._store.read_under(records, keys)

    def records(self, keys: Sequence[bytes]) -> list[bytes]:
        return self._store.records(keys) if keys else []

    def rewound(self, keys: Sequence[bytes]) -> list[bytes]:
        return self._store.rewound(keys)

    def read_rewound(self, records: Sequence[bytes], keys: Sequence[bytes]) -> list[bytes]:
        return self._store.read_rewound(records, keys)

    def scan(self, prefix: bytes) -> Iterator[list[bytes]]:
        return self._store.scan(prefix)

    def lives(self, keys: Sequence[bytes]) -> list[int | None]:
        return self._store.lives(keys) if keys else []

    def remnant(self, key: bytes) -> bytes:
        return self._store.remnant(key)

    def write(self, writes: Writes) -> None:
        self._store.write(writes)

    def swap(self, expected: Mapping[bytes, bytes], writes: Sequence[Writes]) -> bool:
        return self._store.swap(expected, writes)

    def drop(self, prefix: bytes) -> None:
        self._store.drop(prefix)

    def scrub(self) -> str | None:
        return f"The old rows, in any snapshot or append-only file of {self.name}, until Redis next rewrites it."

    def close(self) -> None:
        (self._store if "_store" in vars(self) else self._seeds[0]).close()


class _OneServer(OnlineStore):
    def __init__(self, server: RedisServer) -> None:
        self._server = server

    def read(self, keys: Sequence[bytes]) -> list[bytes]:
        return [value or b"" for value in self._server.ask((b"MGET", *keys))[0]] if keys else []

    def scan(self, prefix: bytes) -> Iterator[list[bytes]]:
        return self._server.scan(starting_with(prefix))

    def lives(self, keys: Sequence[bytes]) -> list[int | None]:
        return list(map(life_of, self._server.ask(*((b"PTTL", key) for key in keys))))

    def write(self, writes: Writes) -> None:
        for commands in _commands(writes):
            self._server.ask(*commands)

    def swap(self, expected: Mapping[bytes, bytes], writes: Sequence[Writes]) -> bool:
        """A transaction, because a script would have Redis copy and hash every value."""
        commands = [command for batch in writes for some in _commands(batch) for command in some]
        watch = [(b"WATCH", *expected), (b"MGET", *expected)] if expected else []

        def attempt(connection: Any) -> bool:
            info, *watched = exchange(connection, [(b"INFO", b"memory"), *watch])
            self._server.refuse_eviction(info)
            if watched and [value or b"" for value in watched[1]] != list(expected.values()):
                exchange(connection, [(b"UNWATCH",)])
                return False
            results = exchange(connection, [(b"MULTI",), *commands, (b"EXEC",)])[-1]
            for error in (result for result in results or () if isinstance(result, Exception)):
                raise error
            return results is not None

        return self._server.lend(attempt)

    def drop(self, prefix: bytes) -> None:
        for keys in self.scan(prefix):
            self._server.ask((b"UNLINK", *keys))

    def close(self) -> None:
        self._server.close()


def _node_urls(url: str) -> list[str]:
    """Of a URL that may list several HOST:PORT, with commas."""
    parts = urlsplit(url)
    user, at, hosts = parts.netloc.rpartition("@")
    return [parts._replace(netloc=user + at + host).geturl() for host in hosts.split(",")] if "," in hosts else [url]


def _commands(writes: Writes) -> Iterator[list[Command]]:
    """A few commands for many rows: a SET for each would cost more in Python than Redis spends on it."""
    for start in range(0, len(writes.keys), _ROWS_PER_SEND):
        keys, values = (items[start : start + _ROWS_PER_SEND] for items in (writes.keys, writes.values))
        commands: list[Command] = [(b"MSET", *chain.from_iterable(zip(keys, values, strict=True)))]
        if writes.expiry:
            commands.append((b"EVAL", _EXPIRE, len(keys), *keys, writes.expiry // 1_000))
        if not all(values):
            commands.append((b"DEL", *(key for key, value in zip(keys, values, strict=True) if not value)))
        yield commands
