"""A project with one synced source `orders`, for the tests of each origin."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from featurectl import FeatureStore
from featurectl.platform.errors import FeaturectlError
from tests.conftest import write_project

EVENTS = "who: string  amount: float  at: timestamp @time"
VERSIONS = f"id: int @key  {EVENTS}  updated: timestamp @changed"
VIEWS = """
entity buyer { who: string }
view v from orders by buyer { n = count()  spent = sum(amount) }
service s { use v.* }
"""
START = datetime(2024, 3, 1, tzinfo=UTC)


def minute(number):
    return START + timedelta(minutes=number)


class Shop:
    def __init__(self, folder):
        self.folder = folder
        self.store = None
        folder.mkdir()

    def declare(self, kind, address, columns=EVENTS, settings=None, more=""):
        """Applies the declaration. By default the connection `sql` is the SQLite file shop.db."""
        write_project(self.folder, f"source orders from {kind} {json.dumps(address)} {{ {columns} }} {VIEWS} {more}")
        self.configure('[connections]\nsql = "sqlite:///shop.db"' if settings is None else settings)
        self.store.apply()

    def configure(self, settings):
        (self.folder / "featurectl.toml").write_text(settings)
        self.close()
        self.store = FeatureStore(self.folder)

    def sql(self, statement, *rows):
        with closing(sqlite3.connect(self.folder / "shop.db")) as connection, connection:
            if rows:
                return connection.executemany(statement, rows).fetchall()
            return connection.execute(statement).fetchall()

    def sync(self, **flags):
        """Returns the number of new events. The report is kept."""
        [self.report] = self.store.sync("orders", **flags)
        return self.report.events

    def refusal(self, **flags):
        with pytest.raises(FeaturectlError) as raised:
            self.sync(**flags)
        return str(raised.value)

    def online(self, who="a"):
        """Returns a buyer's count and sum."""
        found = self.store.get_online_features("s", {"who": [who]})
        return found["v__n"][0].as_py(), found["v__spent"][0].as_py()

    def past(self, time, who="a"):
        [row] = self.store.get_historical_features("s", [{"who": who, "t": time}], "t")
        return row["v__n"], row["v__spent"]

    def lag(self):
        return next(source.sync for source in self.store.status().sources if source.name == "orders")

    def close(self):
        if self.store:
            self.store.close()
