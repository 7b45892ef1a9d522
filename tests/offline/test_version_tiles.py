"""Batch tiles of a keyed source are made from its current versions."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurectl.compiler.layout import EVENTS, layout_of
from featurectl.eventlog import duck
from featurectl.eventlog.reader import Range
from featurectl.offline.tiles import all_tiles, tiles_of
from tests.support.scenarios import instant

TEXT = """
entity customer { customer: string }
source orders {
  order: int @key  customer: string  at: timestamp @time  changed: timestamp @changed  gone: bool @deleted
}
view v from orders by customer { n = count() }
"""
# The order, the customer, the time, when it changed, and whether it is a delete.
VERSIONS = [
    (1, "stays", 50, 30, False),
    (1, "leaves", 10, 10, False),
    (2, "deleted", 11, 11, False),
    (2, None, None, 40, True),
    (3, "stays", 12, 20, False),
    (3, "stays", 13, 20, False),
    *((order, "others", 1, 1, False) for order in range(4, 60)),
]


@pytest.fixture(params=[1, 1 << 20], ids=["dealt", "in one part"])
def opened(request, applied, folder, monkeypatch):
    monkeypatch.setattr(duck, "_BATCH_BYTES", request.param)
    store = applied(TEXT)
    records = [
        {"order": order, "customer": customer, "at": at and instant(at), "changed": instant(changed), "gone": gone}
        for order, customer, at, changed, gone in VERSIONS
    ]
    pq.write_table(pa.Table.from_pylist(records), folder / "orders.parquet")
    store.ingest("orders", folder / "orders.parquet")
    project = store._project
    plan = project.applied().plan
    with duck.connect(project.workspace) as connection:
        yield connection, project.logs.reader(plan.source("orders")), plan.view("v")


def summary(view, keyed_tiles):
    """Each key's number of rows and its `newest`."""
    [series] = layout_of(view).series
    found = {}
    for [keys], tiles in keyed_tiles:
        for key, first, count, newest in zip(keys.to_pylist(), *tiles.first, *tiles.count, tiles.newest, strict=True):
            assert not count or tiles.slots[first + series.revision_slot] == 0
            found[key] = (tiles.slots[first + EVENTS] if count else 0, newest)
    return found


def test_an_entity_that_its_rows_have_left_has_no_tiles_and_knows_when(opened):
    connection, reader, view = opened
    now = summary(view, all_tiles(connection, reader, view, None, 100))
    assert now == {"stays": (2, 50), "leaves": (0, 30), "deleted": (0, 40), "others": (56, 1)}
    held = summary(view, all_tiles(connection, reader, view, 35, 100))
    assert held == {"stays": (1, 20), "leaves": (0, 30), "deleted": (1, 11), "others": (56, 1)}
    keys = pa.table({"customer": ["leaves", "deleted", "unknown"]}).columns
    assert summary(view, tiles_of(connection, reader, view, keys, Range(since=11), 100)) == {"deleted": (0, 40)}
