"""Values that shrink and rows that go, in a lookup, a replica and an index."""

import pytest

from featurectl import FeatureStore, InputError
from featurectl.compiler.layout import EVENTS, TILE_HEADER, layout_of
from featurectl.online.lookup import ServiceLookup
from featurectl.online.replica.table import ReplicaTable
from featurectl.online.rows import DamagedRowError, RowFormat
from featurectl.online.stores.base import Writes
from featurectl.online.tile_writer import TileWriter
from harness.services import wait_until
from tests.conftest import at, values
from tests.online.replica.test_views import caught_up

SHOP = """
entity shop { k: string }
source events { id: int @key  k: string  x: float  e: vector(2)  t: timestamp @time  u: timestamp @changed
                gone: bool @deleted }
view v from events by shop { c = count() over 1h  most = max(x) over 1h  e = last(e)  recent = last_k(x, 2) over 1h }
index near on v.e { metric = l2 }
service s { use v.* }
"""
NOTHING = (0, None, None, [])


def version(number, k, x, changed, gone=False):
    return {"id": number, "k": k, "x": x, "e": [x, 0], "t": at(number), "u": at(changed), "gone": gone}


@pytest.fixture
def stores(applied, folder, online_url, monkeypatch):
    """The project as it reads the online store, and as it reads a replica."""
    monkeypatch.setenv("FEATURECTL_COLLOCATE_SECONDS", "600")
    plain = applied(SHOP, online_url)
    plain.push("events", [version(1, "a", 1, 10), version(2, "a", 9, 10), version(3, "b", 5, 10)])
    with FeatureStore(folder, collocate=["v"]) as near:
        assert nearest(near) == ["b", "a"]
        yield plain, near


def nearest(store):
    caught_up(store)
    return store.retrieve("near", vector=[0, 0], k=5)["k"].to_pylist()


def served(stores):
    """Returns the values of `a` and `b`, on which both ways must agree. So must their counts of events."""
    caught_up(stores[1])
    results = [store._lookups.answer("s", {"k": ["a", "b"]}, at=10**8) for store in stores]
    assert results[0].table() == results[1].table()
    assert results[0].event_counts() == results[1].event_counts()
    found = values(results[0].table())
    for counts in results[0].event_counts().values():
        assert counts.to_pylist() == [row[0] for row in found]
    return found


def generation_of(store):
    applied = store._project.applied()
    generations = store._project.generations(applied.namespace)
    [head] = generations.heads(applied.plan.views)
    return generations, applied.plan.view("v"), head.generation.id


def test_rows_that_leave_and_entities_that_are_erased(stores):
    plain, near = stores
    plain.push("events", [version(2, "b", 9, 20)])
    assert served(stores) == [(1, 1, [1, 0], [1]), (2, 9, [5, 0], [5, 9])]
    assert nearest(near) == ["a", "b"]

    plain.push("events", [version(1, "a", 1, 30, gone=True)])
    assert served(stores)[0] == NOTHING
    assert nearest(near) == ["b"]
    for store in stores:
        with pytest.raises(InputError, match="k='a' already holds a change at 1970-01-01T00:00:30"):
            store.get_online_features("s", {"k": "a"}, at(25))

    plain.erase("shop", {"k": "b"})
    assert served(stores) == [NOTHING, NOTHING]
    assert nearest(near) == []

    plain.push("events", [version(1, "a", 2, 40)])
    assert served(stores) == [(1, 2, [2, 0], [2]), NOTHING]
    assert nearest(near) == ["a"]


def test_an_emptied_tile_outlasts_a_late_copy_of_the_full_one(stores):
    generations, view, generation_id = generation_of(stores[0])
    layout = layout_of(view)
    row = generations.store.read([generations.row_prefix(generation_id) + b"a"])
    full, emptied = (RowFormat("v", layout).unpack(row) for _ in range(2))
    for series, first in zip(layout.series, emptied.first[:, 0], strict=True):
        tile = emptied.slots[first : first + series.width]
        tile[EVENTS] = 0
        tile[TILE_HEADER:] = [slot.empty for slot in series.slots[TILE_HEADER:]]
        tile[series.revision_slot] = 1
    writer = TileWriter(generations, view, generation_id)
    for offset, tiles in enumerate((emptied, full)):
        assert writer.merge(["a"], tiles, {0: offset}, {0: offset + 1})
        assert served(stores) == [NOTHING, (1, 5, [5, 0], [5])]
        assert nearest(stores[1]) == ["b"]


def test_a_damaged_row_is_named_and_stops_no_search(stores, folder):
    plain, _ = stores
    generations, view, generation_id = generation_of(plain)
    keys = [generations.row_prefix(generation_id) + key for key in (b"a", b"b")]
    sound, row = generations.store.read(keys)
    broken = row[:20] + bytes([row[20] ^ 1]) + row[21:]
    generations.store.write(Writes(keys[1:], [broken]))

    table = ReplicaTable(view)
    table.put(["a", "b"], [sound, broken], life=None)
    plan = plain.plan().plan
    look_up = ServiceLookup(plan, plan.service("s"), generations)
    request = {"k": ["z", "a", None, "a", "b", "b"]}
    for read in (
        lambda: look_up(request, None),
        lambda: look_up(request, None, {"v": table}),
        lambda: table.read(["c"]),
    ):
        with pytest.raises(DamagedRowError) as caught:
            read()
        assert (caught.value.view, caught.value.keys) == ("v", ["b"])
    table.put(["b"], [row], life=None)
    assert table.read(["c"], at=10**8)["c"].to_pylist() == [0, 2, 1]

    with FeatureStore(folder, collocate=["v"]) as fresh:
        assert "a" in nearest(fresh)
        wait_until(lambda: nearest(fresh) == ["b", "a"], "the row to be made again")
