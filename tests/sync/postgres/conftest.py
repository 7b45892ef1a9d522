import json
import re
import secrets
from contextlib import ExitStack

import psycopg
import pytest

from featurectl import FeatureStore
from featurectl.compiler.plan import CHANGED, DELETED
from featurectl.eventlog.catalog import Logs
from featurectl.eventlog.duck import connect
from featurectl.eventlog.reader import POSITION, Range
from featurectl.platform.workspace import Workspace
from featurectl.project import Project
from harness.postgres import database, execute
from harness.services import PASSWORD
from tests.conftest import write_project

MARKS = [pytest.mark.xdist_group("postgres"), pytest.mark.filterwarnings("ignore::UserWarning")]
ORDERS = """
CREATE TABLE orders (
    id int PRIMARY KEY, customer int DEFAULT 1, amount numeric(12, 2), note text,
    placed timestamptz DEFAULT now() - interval '1 hour'
)
"""
COLUMNS = "id: int @key  customer: int  amount: float  placed: timestamp @time"
VIEW = """
entity buyer { customer: int }
view v from orders by buyer { n = count() over 30d  spent = sum(amount) over 30d  largest = max(amount) over 30d }
service s { use v.* }
"""
LONG = "(SELECT string_agg(md5(n::text || {}), '') FROM generate_series(1, 200) n)"
"""The SQL for a text that PostgreSQL stores out of line, and so leaves out of an update that does not change it."""


class Shop:
    """A database, and a project with the source `orders`."""

    def __init__(self, url, folder, cleanup):
        self.url = url
        self.folder = folder
        self.connection = cleanup.enter_context(psycopg.connect(url, autocommit=True))
        self._cleanup = cleanup

    def sql(self, statements):
        cursor = self.connection.execute(statements)
        return cursor.fetchall() if cursor.description else None

    def declare(self, columns=COLUMNS, table="public.orders", more="", url=None):
        return self.apply(f"source orders from postgres {json.dumps(table)} {{ {columns} }} {more}", url)

    def apply(self, text, url=None):
        write_project(self.folder, text)
        (self.folder / "featurectl.toml").write_text(f'[connections]\npostgres = "{url or self.url}"\n')
        self.open()
        return self.store.apply()

    def open(self, folder=None):
        self.folder = folder or self.folder
        self.store = self._cleanup.enter_context(FeatureStore(self.folder))

    def start(self, statements="", *declared, **more):
        """Makes the usual table, runs the statements, and syncs for the first time."""
        self.sql(f"{ORDERS}; {statements}")
        self.declare(*declared, **more)
        return self.sync()

    def sync(self):
        """Returns the warnings, as one text."""
        [synced] = self.store.sync()
        return "\n".join(synced.warnings)

    def versions(self, *names):
        """Returns these columns of each version in the log, in the order in which they take effect."""
        workspace = Workspace(self.folder)
        logs = Logs(workspace)
        log = logs.open(Project(self.folder).applied().plan.source("orders"))
        logs.close()
        with connect(workspace) as duck:
            events = log.scan(duck, list(dict.fromkeys([*names, CHANGED, POSITION])), Range())
            if events is None:
                return []
            columns = ", ".join(map(log.field, names))
            found = duck.fetch(f"SELECT {columns} FROM {events} ORDER BY {log.field(CHANGED)}, {log.field(POSITION)}")
        return list(zip(*(column.to_pylist() for column in found.columns), strict=True))

    def rows(self, *names):
        """Returns the log's current rows, with the amount or with these columns, by their ids."""
        newest = {key: rest for key, *rest in self.versions("id", DELETED, *(names or ["amount"]))}
        return {key: row[0] if len(row) == 1 else tuple(row) for key, (gone, *row) in newest.items() if not gone}

    def slots(self):
        ours = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        return [name for (name,) in self.sql(ours)]

    def publications(self):
        return [name for (name,) in self.sql("SELECT pubname FROM pg_publication")]

    def role(self, options=""):
        """Makes a role, and returns its name and its URL."""
        name = f"role_{secrets.token_hex(4)}"
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}' {options}")
        return name, self.url.replace("//owner:", f"//{name}:")

    def obey(self, text):
        """Runs the first SQL that a remedy gives."""
        execute(self.url, re.search(r"`([A-Z][^`]*;)`", text)[1])


@pytest.fixture
def shop(server, folder):
    with database(server) as url, ExitStack() as cleanup:
        yield Shop(url, folder, cleanup)
