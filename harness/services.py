"""Starts real services on free loopback ports, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import redis

from featurectl.devstack.ports import free_ports
from harness.containers import IN_CONTAINERS, REDIS, container

HOST, PASSWORD = "127.0.0.1", "hunter2"


def program(name):
    folders = [Path(sys.prefix, "tools/bin"), *Path("/usr/lib/postgresql").glob("*/bin"), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is not installed: `make test` installs it"
    return found


@contextmanager
def running(command, stop=signal.SIGKILL, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)


def succeeds(step, *errors):
    with suppress(*errors):
        step()
        return True
    return False


def free_port():
    return free_ports(["any"], {})["any"]


@contextmanager
def redis_server(*options, port=None):
    """Yields the server's URL."""
    port = port or free_port()
    arguments = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
    with container(REDIS, ["redis-server", *arguments]) if IN_CONTAINERS else _redis_process(arguments):
        wait_until(lambda: _answers(port), "redis-server to start")
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def _redis_process(arguments):
    program = shutil.which("redis-server")
    if program is None:
        raise RuntimeError("redis-server is not installed: `make test` installs it")
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([program, "--dir", folder, *arguments], stdout=subprocess.DEVNULL)
        try:
            yield
        finally:
            process.kill()
            process.wait()


def _answers(port):
    try:
        with socket.create_connection(("127.0.0.1", port), 1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
    except OSError:
        return False


def redis_client(url):
    return redis.Redis.from_url(url)


def wait_until(condition, what, seconds=120):
    """It asks less often as time goes on, since asking takes the processor from what it waits for."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(min(0.02 + waited / 10, 0.5))
    return result


@contextmanager
def repeating(step, pause=0.05):
    """Calls `step` again and again in a thread. If it fails, the event is set, and its error is raised at the end."""
    stop, errors = threading.Event(), []

    def repeat():
        try:
            while not stop.wait(pause):
                step()
        except Exception as error:
            errors.append(error)
            stop.set()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield stop
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def certificate(folder):
    """One for 127.0.0.1 that signs itself, and its key."""
    files = folder / "certificate.pem", folder / "key.pem"
    request = ["req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test", "-days", "2"]
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run(["openssl", *request, *options], check=True, capture_output=True)
    return files
