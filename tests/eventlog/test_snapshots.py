"""`ingest --snapshot`: files that are a keyed source's whole table at one time."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurectl.platform.errors import InputError
from tests.conftest import at, definitions, values
from tests.eventlog.test_versions import KEYED, csv, logged

UNSTAMPED = KEYED.replace("c: timestamp @changed  gone: bool @deleted", "")


def snapshot(store, folder, second, rows, **flags):
    """Ingests rows given as `KEY=X`, all of which have the time 0."""
    lines = [f"{row.replace('=', ',a,')},1970-01-01" for row in rows.split()]
    path = csv(folder, "table.csv", " ".join(["r,k,x,t", *lines]))
    return store.ingest("events", path, snapshot=True, time=at(second), **flags)


def totals(store, *seconds):
    spine = pa.table({"k": ["a"] * len(seconds), "t": list(map(at, seconds))})
    return [total for (total,) in values(store.get_historical_features("s", spine, "t"))]


def test_a_snapshot_adds_what_has_changed_and_deletes_what_it_lacks(applied, folder):
    store = applied(UNSTAMPED)
    snapshot(store, folder, 10, "a=1 b=2 c=4")
    second = snapshot(store, folder, 20, "a=1 b=8 d=16")
    assert (second.events, second.duplicates, second.warnings) == (3, 1, [])
    assert snapshot(store, folder, 25, "a=1 b=8 d=16").events == 0
    snapshot(store, folder, 30, "")
    snapshot(store, folder, 40, "a=1 b=2 c=4")  # The first file again.
    assert logged(store)[3:6] == [("b", 20, 8), ("d", 0, 16), ("c", 20, "gone")]
    assert totals(store, 20, 21, 31, 41) == [23, 25, 0, 7]


def test_a_changed_row_takes_effect_when_it_says_unless_that_is_too_early(applied, folder):
    store = applied(KEYED)

    def table(second, **changes):
        rows = [{"r": r, "k": "a", "x": float(second), "t": at(0), "c": at(changed)} for r, changed in changes.items()]
        pq.write_table(pa.Table.from_pylist(rows), folder / "table.parquet")
        store.ingest("events", folder / "table.parquet", snapshot=True, time=at(second))

    table(10, a=5, b=5)
    table(20, a=15, b=5)
    assert logged(store) == [("a", 5, 10), ("b", 5, 10), ("a", 15, 20), ("b", 20, 20)]


@pytest.mark.parametrize("seed", range(2))
def test_each_snapshot_stays_true_in_whatever_order_they_come(applied, folder, seed):
    draw = random.Random(seed)
    store = applied(UNSTAMPED.replace("t: timestamp @time", "t: timestamp @time  c: timestamp @changed"))
    tables = {}
    for second in draw.sample(range(10, 60, 10), 5):
        tables[second] = {r: draw.choice([1, 2]) * 10**power for power, r in enumerate("abcdef") if draw.random() < 0.6}
        # Each row says that it changed just before the snapshot.
        stated = at(second - 1).isoformat()
        lines = [f"{r},a,{x},1970-01-01,{stated}" for r, x in tables[second].items()]
        path = csv(folder, "table.csv", " ".join(["r,k,x,t,c", *lines]))
        store.ingest("events", path, snapshot=True, time=at(second))
    assert totals(store, *(second + 1 for second in tables)) == [sum(table.values()) for table in tables.values()]


def test_an_earlier_snapshot_leaves_a_later_one_true(applied, folder):
    store = applied(UNSTAMPED)
    snapshot(store, folder, 20, "a=1 b=2 c=4")
    snapshot(store, folder, 10, "a=1 b=8 d=16")
    assert totals(store, 11, 21) == [25, 7]


def test_a_row_that_is_set_aside_is_not_deleted(applied, folder):
    store = applied(UNSTAMPED)
    snapshot(store, folder, 10, "a=1 b=2 c=4")
    assert snapshot(store, folder, 20, "a=8 b=oops =16", skip_bad_rows=True).bad_rows == 2
    assert totals(store, 21) == [10]
    with pytest.raises(InputError, match="line 3") as refusal:
        snapshot(store, folder, 30, "a=1 b=2,too,wide", skip_bad_rows=True)
    assert "cannot tell which rows are gone" in refusal.value.hint


def test_a_file_with_no_times_takes_the_snapshots(applied, folder):
    store = applied(UNSTAMPED)
    store.ingest("events", csv(folder, "table.csv", "r,k,x a,a,1"), snapshot=True, time=at(10))
    assert totals(store, 10, 11) == [0, 1]


def test_a_misnamed_time_column_is_not_taken_for_none(applied, folder):
    store = applied(UNSTAMPED.replace("t: timestamp @time", "placed_at: timestamp @time"))
    with pytest.raises(InputError, match="has no column `placed_at`, but has `place_at`"):
        store.ingest("events", csv(folder, "table.csv", "r,k,x,place_at a,a,1,1970-01-01"), snapshot=True, time=at(10))


def test_a_row_with_an_id_may_come_back(applied, folder):
    store = applied(UNSTAMPED.replace("k: string  x", "k: string @id  x"))
    for second, rows in ((10, "a=1"), (20, ""), (30, "a=1")):
        snapshot(store, folder, second, rows)
    assert totals(store, 11, 21, 31) == [1, 0, 1]


def test_what_cannot_be_a_snapshot_is_refused(applied, folder):
    store = applied(UNSTAMPED)
    snapshot(store, folder, 10, "a=1")
    with pytest.raises(InputError, match="more than one row with `r` 'b'"):
        snapshot(store, folder, 20, "b=1 c=1 b=2")
    with pytest.raises(InputError, match="needs `--time`"):
        store.ingest("events", folder / "table.csv", snapshot=True)
    with pytest.raises(InputError, match="is in the future"):
        store.ingest("events", folder / "table.csv", snapshot=True, time="2199-01-01")
    for name in ("empty.csv", "empty.jsonl"):
        (folder / name).touch()
        with pytest.raises(InputError, match=name):
            store.ingest("events", folder / name, snapshot=True, time=at(20))
    assert logged(store) == [("a", 0, 1)]


def test_a_snapshot_needs_a_key(applied, folder):
    store = applied(definitions("total = sum(x)"))
    with pytest.raises(InputError, match="needs a `@key`"):
        snapshot(store, folder, 10, "a=1")
