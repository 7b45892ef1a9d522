"""A bounded queue in front of a few threads."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from featurectl.errors import DeadlineError, OverloadError

_Result = TypeVar("_Result")


class WorkQueue:
    """For one event loop. What does not fit is refused at once, and what has waited too long is dropped."""

    def __init__(self, threads: int, requests: int, rows: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._most_requests, self._most_rows = requests, rows
        self.requests = self._rows = 0

    def check_room(self) -> None:
        if self.requests >= self._most_requests or self._rows >= self._most_rows:
            raise OverloadError("the server is overloaded", "try again after a pause, or add workers")

    async def run(self, work: Callable[[], _Result], rows: int, deadline: float) -> _Result:
        """Callers check for room first. `deadline` is by `time.monotonic`."""

        def in_time() -> _Result:
            if time.monotonic() > deadline:
                raise DeadlineError("the request's deadline passed while it waited", "allow longer, or add workers")
            return work()

        self.requests += 1
        self._rows += rows
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, in_time)
        finally:
            self.requests -= 1
            self._rows -= rows

    def close(self) -> None:
        self._pool.shutdown()
