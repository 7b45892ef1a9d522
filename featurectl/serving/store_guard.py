"""A circuit breaker for the online store."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from featurectl.online.rows import DamagedRowError
from featurectl.platform.errors import StoreError

STORE_SECONDS = 1.0
"""How long a lookup waits for the online store."""


class _Outage(NamedTuple):
    retry_at: float
    error: StoreError


class StoreGuard:
    """Keeps every request from waiting for a store that hangs. Such a store is tried again once a second."""

    def __init__(self) -> None:
        self._outage: _Outage | None = None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Runs a block that reads the store, or raises the last error at once if the store has just hung."""
        began = time.monotonic()
        outage = self._outage
        if outage:
            if began < outage.retry_at:
                raise StoreError(outage.error.message, outage.error.hint)
            # This request tries the store, and the others go on failing meanwhile.
            self._outage = _Outage(began + 2 * STORE_SECONDS, outage.error)
        try:
            yield
        except StoreError as error:
            now = time.monotonic()
            has_hung = now - began > STORE_SECONDS / 2 and not isinstance(error, DamagedRowError)
            self._outage = _Outage(now + STORE_SECONDS, error) if has_hung else None
            raise
        self._outage = None
