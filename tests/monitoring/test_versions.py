"""Each cause of skew is named for rows that change."""

import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurectl.compiler import times
from tests.conftest import at
from tests.monitoring.conftest import causes, now
from tests.monitoring.test_skew import serve
from tests.support.scenarios import as_records, as_spine
from tests.support.versions import VersionScenario

TEXT = """
entity one { k: string }
source events { row: int @key  k: string  x: float  t: timestamp @time  c: timestamp @changed  gone: bool @deleted }
view v from events by one { total = sum(x) over 1d  most = max(x) }
service s { use v.* }
"""
PLACED = at(times.now() / 1e6 - 600)


def version(row, k, x, seconds_ago=0, gone=False):
    return {"row": row, "k": k, "x": x, "t": PLACED, "c": at(times.now() / 1e6 - seconds_ago), "gone": gone}


CHANGES = {
    "update": lambda ago: version(1, "a", 9.0, ago),
    "move": lambda ago: version(1, "elsewhere", 7.0, ago),
    "delete": lambda ago: version(1, None, None, ago, gone=True),
}


def of_both(its_causes):
    return {"v__total": its_causes, "v__most": its_causes}


@pytest.fixture
def store(logged):
    made = logged(TEXT)
    made.push("events", [version(1, "a", 7.0, 500), version(2, "a", 1.0, 400), version(3, "b", 2.0, 400)])
    return made


def test_a_value_that_a_later_version_changed_is_no_skew(store):
    for change in CHANGES.values():
        store.get_online_features("s", {"k": ["a", "b", "elsewhere"]})
        store.push("events", [change(0)])
    serve(store, "a", "elsewhere")
    report = store.skew("s")
    assert (report.rows, report.causes, report.alarms) == (11, {}, [])


@pytest.mark.parametrize("change", CHANGES)
def test_a_late_version_is_late(store, change):
    serve(store, "a", "b")
    store.push("events", [CHANGES[change](200)])
    assert causes(store.skew("s")) == of_both({"late": 1})


@pytest.mark.parametrize("change", CHANGES)
def test_a_version_that_was_on_time_but_not_yet_pushed_was_in_flight(store, change):
    happened = CHANGES[change](0)
    time.sleep(0.05)
    store.get_online_features("s", {"k": ["a", "b"]})
    store.push("events", [happened])
    store.close()
    report = store.skew("s", max_lag="1m")
    assert (causes(report), report.alarms) == (of_both({"in_flight": 1}), [])
    assert 0.05 <= report.lag.p50 < 60


@pytest.mark.parametrize("seconds_ago", [30, 450], ids=["the newest change", "before another row's"])
def test_a_store_that_lacks_a_loaded_version_is_behind(store, folder, seconds_ago):
    pq.write_table(pa.Table.from_pylist([CHANGES["move"](seconds_ago)]), folder / "more.parquet")
    store.ingest("events", folder / "more.parquet")
    serve(store, "a", "b")
    store.materialize()
    assert causes(store.skew("s")) == of_both({"store_behind": 1})


def test_a_delete_from_a_clock_that_is_fast(store):
    store.push("events", [CHANGES["delete"](-100)])
    serve(store, "a", "b")
    assert causes(store.skew("s")) == of_both({"ahead_of_clock": 1})


def test_a_wrong_value_that_no_change_accounts_for_is_unexplained(store, build_wrongly):
    build_wrongly()
    store.push("events", [CHANGES["update"](0)])
    serve(store, "a", "b")
    assert causes(store.skew("s")) == of_both({"unexplained": 1})


@pytest.mark.slow
def test_shuffled_versions_are_only_ever_late(logged):
    scenario = VersionScenario("healthy", origin=times.now() - 15 * times.DAY)
    store = logged(scenario.text)
    third = len(scenario.events) // 3 + 1
    for start in range(0, len(scenario.events), third):
        store.push("events", as_records(scenario.events[start : start + third]))
        since = now()
        store.get_online_features("s", as_spine(scenario.requests(40)))
    store.close()
    assert set(store.skew("s").causes) == {"late"}
    assert store.skew("s", since).causes == {}
