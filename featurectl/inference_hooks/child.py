"""A Python process of our own, and a connection to it. It ends when that connection does, and so with its parent."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class ChildDied(Exception):
    """It has ended, or has been ended for not answering."""


class Child:
    """Not multiprocessing's, which would import the user's script again."""

    def __init__(self) -> None:
        self._lock, self._is_closed = threading.Lock(), False
        self._process: subprocess.Popen[bytes] | None = None

    def spawn(self, module: str, environment: Mapping[str, str]) -> None:
        with self._lock:
            if self._is_closed:
                raise ChildDied("it was closed")
            ours, theirs = socket.socketpair()
            with theirs:
                ours.setblocking(True)
                self._connection = Connection(ours.detach())
                path = os.pathsep.join(filter(None, sys.path))
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**environment, **os.environ, "PYTHONPATH": path},
                    start_new_session=True,
                )

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._death() from None

    def ask(self, message: object, seconds: float) -> Any:
        """Its reply. One that is an exception is raised."""
        self.send(message)
        try:
            if not self._connection.poll(seconds):
                self.close()
                raise ChildDied(f"it did not answer within {seconds:g} s")
            reply = self._connection.recv()
        except (OSError, EOFError):
            raise self._death() from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def check(self) -> None:
        if self._process and self._process.poll() is not None:
            raise self._death()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.kill()
                self._process.wait()

    def _death(self) -> ChildDied:
        self.close()
        return ChildDied(f"its process ended with status {self._process and self._process.returncode}")


def serve_parent(work: Callable[[Connection], None]) -> None:
    """A service manager may signal all of a server's processes at once, and the parent needs this one to drain."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        work(Connection(int(sys.argv[1])))
