"""The oracle, the join, SQLite, Redis and a replica agree on rows that change, however the versions came in."""

from itertools import pairwise

import pyarrow as pa
import pytest

from featurectl import FeatureStore
from featurectl.eventlog import duck
from featurectl.offline import tiles
from tests.conftest import SEEDS, write_project
from tests.everywhere.test_oracle import check_online
from tests.support import oracle
from tests.support.oracle import micros
from tests.support.scenarios import VIEWS, WINDOWS, as_records, as_spine, instant, write_events
from tests.support.versions import VersionScenario


def deliver(store, scenario, versions, path):
    """Sends versions in by the way that the path's suffix names, and puts them online."""
    if path.suffix == ".dicts":
        store.push("events", as_records(versions))
    elif path.suffix == ".arrow":
        store.push("events", pa.Table.from_pylist(versions, scenario.schema))
    else:
        write_events(path, versions, scenario.schema)
        store.ingest("events", path, nulls=["\\N"])
        store.materialize()


def check_join(scenario, store, versions):
    requests = scenario.requests(60)
    training = store.get_historical_features("s", as_spine(requests), time="t")
    assert scenario.mismatches(training, requests, versions) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3 + SEEDS))
def test_every_engine_agrees_with_the_oracle(seed, folder, redis_url, monkeypatch):
    scenario = VersionScenario(seed, arrivals=seed % 3 == 2)
    pick = scenario.random
    if seed == 0:
        scenario.cover(WINDOWS)
    if seed % 2:
        monkeypatch.setattr(duck, "_BATCH_BYTES", 1)  # Many buckets, with versions spilled to disk.
        monkeypatch.setattr(tiles, "_KEYS_PER_PASS", 3)
    on_sqlite = FeatureStore(write_project(folder, scenario.text))
    on_redis = FeatureStore(write_project(folder, scenario.text, redis_url))
    on_sqlite.apply()
    on_redis.materialize()

    cuts = [0, *sorted(pick.sample(range(1, len(scenario.events)), 4)), len(scenario.events)]
    for start, stop in pairwise(cuts):
        store = pick.choice([on_sqlite, on_redis])
        way = pick.choice([".csv", ".parquet", ".jsonl", ".dicts", ".arrow"])
        deliver(store, scenario, scenario.events[start:stop], folder / f"{start}{way}")
        so_far = scenario.events[:stop]
        check_online(scenario, store, so_far, [scenario.newest(so_far) + 1])
    check_join(scenario, on_sqlite, scenario.events)

    newest = scenario.newest()
    until = oracle.changed(pick.choice(scenario.events))
    for store in (on_sqlite, on_redis):
        store.materialize()
        check_online(scenario, store, scenario.events, [newest + 1, newest + micros("10s"), newest + micros("40d")])
        store.materialize(until=instant(until))
        check_online(scenario, store, scenario.events, [until, newest + 1])
    with FeatureStore(folder, collocate=VIEWS) as collocated:
        check_online(scenario, collocated, scenario.events, [newest + 1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1 + SEEDS))
def test_a_reverted_load_of_versions_leaves_no_trace(seed, applied, folder, online_url):
    scenario = VersionScenario(f"revert {seed}")
    store = applied(scenario.text, online_url)
    first, bad, last = (scenario.events[start::3] for start in range(3))
    for name, versions in {"first.parquet": first, "bad.parquet": bad, "last.dicts": last}.items():
        deliver(store, scenario, versions, folder / name)

    store.revert("events", store.loads("events")[1].id)

    kept = first + last
    check_online(scenario, store, kept, [scenario.newest(kept) + 1, scenario.newest() + micros("1d")])
    check_join(scenario, store, kept)
