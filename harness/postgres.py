"""Starts a real PostgreSQL on a free loopback port, for the tests and the benchmarks. It demands a password."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from harness.services import HOST, PASSWORD, free_port, program, running, succeeds, wait_until

SETTINGS = {"wal_level": "logical", "fsync": "off", "max_replication_slots": 50, "max_wal_senders": 20}


@contextmanager
def postgres(**settings):
    """Yields the URL of the superuser `owner`, and the server's process. `settings` are laid over `SETTINGS`."""
    port = free_port()
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to be root.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        options = ["-U", "owner", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run([program("initdb"), *options, "data"], cwd=folder, user=user, check=True, capture_output=True)
        with Path(folder, "data", "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in (SETTINGS | settings).items())
        command = [program("postgres"), "-D", "data", "-h", HOST, "-p", port, "-k", ""]
        url = f"postgresql://owner:{PASSWORD}@{HOST}:{port}/postgres"
        with running(command, signal.SIGQUIT, cwd=folder, user=user) as process:
            wait_until(lambda: succeeds(lambda: psycopg.connect(url).close(), psycopg.Error), "PostgreSQL")
            yield url, process


def execute(url, statements, parameters=None):
    """Runs SQL in a connection of its own, and returns the rows of its first statement, if that has any."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statements, parameters)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def database(server_url, options=""):
    """Yields the URL of a new, empty database on that server. At the end it is dropped, and its slots with it."""
    name = f"db_{secrets.token_hex(4)}"
    execute(server_url, f"CREATE DATABASE {name} {options}")
    try:
        yield f"{server_url.rpartition('/')[0]}/{name}"
    finally:
        in_use = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = %s AND active"
        wait_until(lambda: not execute(server_url, in_use, [name]), "the slots to be free")
        execute(server_url, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
