"""Rows that `materialize --until` holds at an instant stand beside the live ones, and answer only for the past."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from featurectl import FeatureStore, InputError, StoreError
from featurectl.compiler.times import SECOND
from featurectl.project.lookups import Lookups
from harness.services import redis_client
from tests.conftest import SOURCE, at, definitions, event, run, values, write_project

TOTAL = definitions("total = sum(x)")


def totals(store, second=None, keys="ab"):
    found = store.get_online_features("s", {"k": list(keys)}, None if second is None else at(second))
    return [total for (total,) in values(found)]


@pytest.mark.parametrize("kind", ["sqlite", "redis", "cluster", "second store", "collocated"])
def test_held_rows_answer_for_their_instant_and_live_rows_for_now(kind, folder, request):
    write_project(folder, TOTAL, request.getfixturevalue("cluster").url if kind == "cluster" else None)
    if kind == "second store":
        far = request.getfixturevalue("redis_url")
        (folder / "featurectl.toml").write_text(f'online_store = "far"\n[online_stores]\nfar = "{far}"\n')
    elif kind in ("redis", "collocated"):
        write_project(folder, TOTAL, request.getfixturevalue("redis_url"))
    with FeatureStore(folder, collocate=["v"] if kind == "collocated" else []) as store:
        store.apply()
        store.push("events", [event("a", 1, 1), event("a", 7, 2), event("b", 7, 4), event("a", 20, 8)])
        store.materialize(until=at(5))
        store.gc()
        assert (totals(store), totals(store, 21)) == ([11, 4], [11, 4])
        assert (totals(store, 5), totals(store, 2)) == ([1, 0], [1, 0])
        assert totals(store, 8, "b") == [4]
        with pytest.raises(InputError, match="materialize --until 1970-01-01T00:00:08Z"):
            totals(store, 8)
        [view] = store.status().views
        assert (view.state, view.until) == ("held", "1970-01-01T00:00:05Z")

        store.materialize()
        assert (totals(store), store.status().views[0].state) == ([11, 4], "current")
        with pytest.raises(InputError, match="already holds an event"):
            totals(store, 5)


def test_holding_also_brings_the_live_rows_up_to_the_log(applied, folder):
    store = applied(definitions("total = sum(x) over 7d"))
    now = datetime.now(UTC)
    lines = (f",a,{x},,{(now - timedelta(days=days)).isoformat()}\n" for x, days in ((1, 30), (2, 1)))
    (folder / "in.csv").write_text("id,k,x,n,t\n" + "".join(lines))
    store.ingest("events", folder / "in.csv")
    then = (now - timedelta(days=29)).isoformat()
    run(folder, "materialize", "--until", then)
    assert totals(store, keys="a") == [2]
    assert json.loads(run(folder, "get", "s", "k=a", "--at", then, "--json").stdout) == {"v__total": 1}


def test_a_view_that_counts_events_at_the_instant_itself_holds_them(applied):
    store = applied(f"{SOURCE} view v from events by key inclusive {{ total = sum(x) }}  service s {{ use v.* }}")
    store.push("events", [event("a", 5, 1), event("a", 6, 2)])
    store.materialize(until=at(5))
    assert totals(store, 5) == [1, 0]


def test_a_push_releases_held_rows_and_frees_their_room(applied, redis_url):
    store = applied(TOTAL, redis_url)
    store.push("events", [event("a", 1, 1), event("a", 9, 2)])
    size = redis_client(redis_url).dbsize()
    store.materialize(until=at(5))
    store.push("events", [event("a", 2, 4)])
    assert (totals(store), redis_client(redis_url).dbsize()) == ([7, 0], size)
    with pytest.raises(InputError, match="already holds an event"):
        totals(store, 5)


def test_erasing_an_entity_takes_it_out_of_the_held_rows_too(applied):
    store = applied(TOTAL)
    store.push("events", [event("a", 1, 1), event("b", 1, 2), event("b", 9, 4)])
    store.materialize(until=at(5))
    store.erase("key", {"k": "a"})
    assert (totals(store, 5), totals(store)) == ([0, 2], [0, 6])


def test_an_index_is_searched_among_the_held_rows(applied):
    store = applied(
        """entity key { k: string }
        source events { k: string  e: vector(2)  t: timestamp @time }
        view v from events by key { e = last(e) }
        index near on v.e { metric = dot }"""
    )
    vectors = (("a", [2, 0], 1), ("b", [1, 0], 1), ("b", [3, 0], 9), ("c", [4, 0], 9))
    store.push("events", [{"k": k, "e": e, "t": at(second)} for k, e, second in vectors])
    store.materialize(until=at(5))
    assert store.retrieve("near", vector=[1, 0], k=3, at=at(5))["k"].to_pylist() == ["a", "b"]
    assert store.retrieve("near", vector=[1, 0], k=3)["k"].to_pylist() == ["c", "b", "a"]


def test_held_rows_that_an_earlier_version_put_in_place_of_the_live_ones_do_not_answer_for_now(
    applied, folder, redis_url
):
    store = applied(TOTAL, redis_url)
    redis = redis_client(redis_url)
    store.push("events", [event("a", 1, 1), event("a", 9, 2)])
    store.materialize(until=at(5))
    live, held = sorted(redis.keys("*:head:*"))
    redis.rename(held, live)
    assert totals(store, 5) == [1, 0]
    for second in (None, 10):
        with pytest.raises(StoreError, match=r"(?s)lack the events from 1970-01-01T00:00:05Z on.*materialize"):
            Lookups(store._project).answer("s", {"k": "a"}, second and second * SECOND)
    assert "missing, but for any that are held at 1970-01-01T00:00:05Z" in run(folder, "status", code=1).stderr
    assert (totals(store), totals(store, 5)) == ([3, 0], [1, 0])
