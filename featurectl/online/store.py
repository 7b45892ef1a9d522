"""What an online store must do. It holds bytes under keys, and knows nothing of views or tiles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from featurectl.errors import InputError
from featurectl.settings import Settings, sqlite_path


class Writes(NamedTuple):
    keys: Sequence[bytes]
    values: Sequence[bytes]
    """In a swap, an empty value deletes its key."""
    expiry: int | None = None
    """Microseconds from now after which the store may forget these."""


class OnlineStore(Protocol):
    name: str
    """For messages. It holds no password."""

    def read(self, keys: Sequence[bytes]) -> list[bytes]:
        """All the values as of one instant, in one round trip. A missing key gives an empty value."""

    def write(self, writes: Writes) -> None:
        """Fast, but not atomic: for keys that nothing reads yet."""

    def swap(self, expected: Mapping[bytes, bytes], writes: Sequence[Writes]) -> bool:
        """Makes all the writes if every expected key has its expected value, and otherwise none."""

    def drop(self, prefix: bytes) -> None:
        """Deletes every key that starts with `prefix`."""

    def scrub(self) -> str | None:
        """Removes what deleted rows have left in the store's files, or else says where that may be."""

    def close(self) -> None: ...


def open_store(settings: Settings, root: Path, timeout: float = 60) -> OnlineStore:
    url = settings.online_url
    if path := sqlite_path(url, root):
        from featurectl.online.sqlite import SqliteStore

        return SqliteStore(path)
    if url.startswith(("redis://", "rediss://", "unix://")):
        from featurectl.online.redis import RedisStore

        return RedisStore(url, settings.allow_eviction, timeout)
    raise InputError("the setting `online_url` names no known store", "use redis://HOST:PORT/DB or sqlite:///FILE")
