"""Faults that feature stores are known for, each on every engine that it touches."""

import json
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

from featurectl import ConflictError, FeatureStore
from harness.server import command
from harness.services import redis_client
from tests.conftest import at, definitions, event, run, values, write_project

# Each case has features, pushes of (key, second, value), and requests of (key, second, expected features).
CASES = {
    "repeated rows": ("f = last(x)", [[("a", 5, 7)]], [("a", 10, (7,)), ("a", 10, (7,))]),
    "no events": ("c = count()  f = last(x)", [], [("a", 1, (0, None)), ("b", 2, (0, None))]),
    "a null outlives an old value": ("f = last(x)", [[("a", 1, 8)], [("a", 2, None)]], [("a", 3, (None,))]),
    "ties": (
        "f = last(x)  g = sum(x)",
        [[("a", 10, 2)], [("a", 10, 4)]],
        [("a", 11, (4, 6)), ("a", 10, (None, 0))],
    ),
    "null key": ("f = last(x)", [[(None, 1, 9), ("", 1, 3)]], [(None, 2, (None,)), ("", 2, (3,))]),
    "null key has no count": ("c = count()", [[(None, 1, 9)]], [(None, 2, (None,)), ("", 2, (0,))]),
    "answers stay with their keys": (
        "f = last(x)",
        [[("a", 1, 1), ("z", 1, 9)]],
        [("z", 2, (9,)), ("unknown", 2, (None,)), ("a", 2, (1,)), ("z", 2, (9,))],
    ),
    "an older write loses": ("f = last(x)", [[("a", 8, 80), ("a", 3, 30)], [("a", 5, 50)]], [("a", 9, (80,))]),
    "ttl": ("f = last(x) over 60s", [[("a", 0, 5)]], [("a", 60, (5,)), ("a", 61, (None,))]),
    "an idle key empties": (
        "c = count() over 60s  f = sum(x) over 60s  m = max(x) over 60s",
        [[("a", 0, 5)]],
        [("a", 30, (1, 5, 5)), ("a", 120, (0, 0, None))],
    ),
    "lists keep the order of ties, skip nulls, and empty out": (
        "recent = last_k(x, 3) over 60s  early = first_k(x, 2) over 60s  seen = last_distinct(x, 3) over 60s",
        [[("a", 10, 2), ("a", 10, 4), ("a", 11, None)], [("a", 10, 4), ("a", 5, 9)]],
        [("a", 12, ([4, 4, 2], [9, 2], [4, 2, 9])), ("a", 200, ([], [], []))],
    ),
    "caps hold, and repeats count": (
        "kinds = count_distinct(x, 2)  top = top_k(x, 3)  counts = histogram(x, 2)  median = percentile(x, 0.5)",
        [[("a", 1, 7), ("a", 2, 7), ("a", 3, 3)], [("a", 4, -0.0), ("a", 5, 0.0)]],
        [("a", 6, (2, [7, 7, 3], [(0, 2), (3, 1)], 3)), ("b", 6, (0, [], [], None))],
    ),
    "decay goes on with no event": (
        "heat = decayed_sum(x, 10s)",
        [[("a", 10, 4)], [("a", 0, 8)]],
        [("a", 20, (4,)), ("a", 40, (1,))],
    ),
    "large values leave no trace": (
        "f = sum(x) over 10s",
        [[("a", 0, 1e18), ("a", 100, 1), ("a", 101, 1)]],
        [("a", 1, (1e18,)), ("a", 102, (2,))],
    ),
    "variance does not cancel": (
        "f = variance(x)  g = stddev(x) over 1m",
        [[("a", 1, 1e9 + 1), ("a", 2, 1e9 + 2)], [("a", 3, 1e9 + 3)]],
        [("a", 4, (1, 1))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_case(case, applied, online_url):
    features, pushes, requests = CASES[case]
    store = applied(definitions(features), online_url)
    for push in pushes:
        store.push("events", [event(*fields) for fields in push])

    spine = pa.Table.from_pylist([{"k": k, "t": at(t), "label": i} for i, (k, t, _) in enumerate(requests)])
    training = store.get_historical_features("s", spine, time="t")
    assert values(training) == [expected for _, _, expected in requests]
    assert training.select(spine.column_names) == spine

    newest = max((second for push in pushes for _, second, _ in push), default=0)
    for second in sorted({second for _, second, _ in requests}, reverse=True):
        if second <= newest:
            store.materialize(until=at(second))
        asked = [request for request in requests if request[1] == second]
        online = store.get_online_features("s", {"k": [k for k, _, _ in asked]}, at=at(second))
        assert values(online) == [expected for _, _, expected in asked]


def test_empty_requests_keep_the_full_schema(applied, online_url):
    store = applied(definitions("c = count()  f = last(id)"), online_url)
    store.push("events", [event("a", 1, id="x")])
    store.push("events", [])
    spine = pa.schema({"k": pa.string(), "t": pa.timestamp("us")}).empty_table()
    features = pa.schema({"v__c": pa.int64(), "v__f": pa.string()})
    assert (
        store.get_historical_features("s", spine, time="t") == pa.unify_schemas([spine.schema, features]).empty_table()
    )
    assert store.get_online_features("s", {"k": []}) == features.empty_table()


def test_a_push_that_resends_a_files_event_counts_it_once(applied, folder, online_url):
    store = applied(definitions("f = sum(x)"), online_url)
    (folder / "old.jsonl").write_text(json.dumps(event("a", 90, 5, id="e1"), default=str))
    store.ingest("events", folder / "old.jsonl")
    result = store.push("events", [event("a", 90, 5, id="e1"), event("a", 110, 2, id="e2")])
    assert (result.events, result.duplicates) == (1, 1)
    assert values(store.get_online_features("s", {"k": "a"})) == [(7,)]


@pytest.mark.slow
def test_colliding_ingests_log_each_row_once(applied, folder):
    store = applied(definitions("c = count()"))
    for name, ids in {"a.csv": range(3_000), "b.csv": range(2_000, 5_000)}.items():
        rows = [f"{i},a,1,1,2024-01-01" for i in ids] + [f"\\N,{name},1,1,2024-01-01"]
        (folder / name).write_text("\n".join(["id,k,x,n,t", *rows]))
    ingests = [
        subprocess.Popen(command(folder, "ingest", "events", f, "--null", "\\N")) for f in ("a.csv", "b.csv", "a.csv")
    ]
    assert [process.wait() for process in ingests] == [0, 0, 0]
    store.materialize()
    assert values(store.get_online_features("s", {"k": ["a", "a.csv", "b.csv"]})) == [(5_000,), (1,), (1,)]


def test_of_colliding_applies_one_wins_and_a_reader_sees_whole_plans(applied, folder, online_url):
    def plan(factor):
        return definitions(f"f = sum(x * {factor})") + f"service both {{ use v.*  factor = {factor} }}"

    reader = applied(plan(1), online_url)
    reader.push("events", [event("a", 1, 1)])
    proposals = {factor: FeatureStore(write_project(folder, plan(factor))).plan() for factor in (2, 3)}
    outcomes = {}
    seen = set()

    def apply(factor):
        try:
            outcomes[factor] = FeatureStore(folder).apply(proposals[factor]).version
        except ConflictError as error:
            outcomes[factor] = error.message

    threads = [threading.Thread(target=apply, args=[factor]) for factor in proposals]
    for thread in threads:
        thread.start()
    running = True
    while running:
        running = any(thread.is_alive() for thread in threads)
        seen.add(tuple(reader.get_online_features("both", {"k": "a"}).to_pylist()[0].values()))

    [winner] = [factor for factor, outcome in outcomes.items() if outcome == 2]
    assert "another `apply` switched the plan first" in outcomes[5 - winner]
    assert seen - {(1, 1)} == {(winner, winner)}


@pytest.mark.slow
def test_a_push_survives_an_immediate_exit(applied, folder, online_url):
    store = applied(definitions("c = count()"), online_url)
    script = (
        "import os, sys, featurectl\n"
        "featurectl.FeatureStore(sys.argv[1]).push('events', [{'k': 'a', 't': '2024-01-01'}] * 3)\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
    assert values(store.get_online_features("s", {"k": "a"})) == [(3,)]
    assert store.status().sources[0].events == 3


def test_a_flushed_redis_is_built_again_by_a_lookup(applied, folder, redis_url):
    store = applied(definitions("c = count()"), redis_url)
    store.push("events", [event("a", 1)])
    assert values(store.get_online_features("s", {"k": "a"})) == [(1,)]
    redis_client(redis_url).flushall()
    assert values(store.get_online_features("s", {"k": "a"})) == [(1,)]
    redis_client(redis_url).flushall()
    assert "made again from the log" in run(folder, "get", "s", "k=a").stderr


def test_a_push_to_a_flushed_redis_restores_the_other_keys_too(applied, redis_url):
    store = applied(definitions("c = count()"), redis_url)
    store.push("events", [event("a", 1)])
    redis_client(redis_url).flushall()
    store.push("events", [event("b", 2)])
    assert values(store.get_online_features("s", {"k": ["a", "b"]})) == [(1,), (1,)]
