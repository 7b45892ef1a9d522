"""SIGKILL at every point leaves the old state or the new one, and running the command again finishes the job."""

import itertools
import shutil
import signal
import sqlite3
from contextlib import closing
from typing import NamedTuple

import pytest

from featurectl import FeatureStore
from harness.services import redis_client
from tests.conftest import at, definitions, event, values, write_project
from tests.support import victim
from tests.support.forked import FORKS

pytestmark = pytest.mark.slow

SECOND_VIEW = "view w from events by key { c = count() }  service both { use v.*, w.* }"
REQUEST = {"k": ["a", "b"]}
LATER = [event("a", 20, 2, id="e2"), event("b", 40 * 86_400, 4, id="e3")]
OPERATIONS = {
    "ingest": ("ingest", lambda folder: ["events", folder / "later.csv"], {}),
    "replace": ("ingest", lambda folder: ["events", folder / "later.csv"], {"replace": (at(0), at(10**7))}),
    "push": ("push", lambda _: ["events", LATER], {}),
    "materialize": ("materialize", lambda _: [], {}),
    "rebuild": ("materialize", lambda _: [], {"rebuild": True}),
    "compact": ("compact", lambda _: [], {"grace": "0s"}),
    "apply": ("apply", lambda _: [], {}),
}


class Seen(NamedTuple):
    offline: tuple
    online: list


def observe(folder):
    """Returns what can be seen of the registry and the log, and what can be seen online."""
    with FeatureStore(folder) as store, closing(sqlite3.connect(folder / ".featurectl/registry.db")) as registry:
        training = store.get_historical_features("both", {**REQUEST, "t": at(10**8)}, time="t")
        published = registry.execute("SELECT feature_view_name FROM feature_views ORDER BY 1").fetchall()
        offline = store.status().version, published, training
        return Seen(offline, values(store.get_online_features("both", REQUEST)))


def stored_keys(folder, url):
    if url.startswith("redis"):
        return redis_client(url).dbsize()
    with closing(sqlite3.connect(folder / ".featurectl/online.db")) as online:
        return online.execute("SELECT count(*) FROM online_rows").fetchone()[0]


# `ingest` and `compact` do not touch the online store, and `apply` and `push` write to it as these two do.
ON_REDIS = ("rebuild", "materialize")


@pytest.mark.parametrize(
    ("operation", "kind"),
    [(name, "sqlite") for name in OPERATIONS if name != "rebuild"] + [(name, "redis") for name in ON_REDIS],
)
def test_killed_at_every_point(operation, kind, applied, folder, tmp_path, request):
    online_url = request.getfixturevalue("redis_url") if kind == "redis" else "sqlite:///.featurectl/online.db"
    store = applied(definitions("f = sum(x)") + SECOND_VIEW, online_url)
    store.push("events", [event("a", 10, 1, id="e1")])
    (folder / "later.csv").write_text(
        "id,k,x,n,t\n" + "".join(f"{e['id']},{e['k']},{e['x']},,{e['t']}\n" for e in LATER)
    )
    if operation in ("materialize", "rebuild", "compact"):
        store.ingest("events", folder / "later.csv")
    if operation == "apply":
        added = "source more { k: string  t: timestamp @time }  view u from more by key { c = count() }"
        write_project(folder, definitions("f = sum(x * 10)") + SECOND_VIEW + added)
    store.close()
    redis = redis_client(online_url) if online_url.startswith("redis") else None
    saved = {key: redis.dump(key) for key in redis.scan_iter()} if redis else None
    method, args, kwargs = OPERATIONS[operation]

    def fresh_copy(name):
        if redis:
            redis.flushall()
            for key, value in saved.items():
                redis.restore(key, 0, value)
        return shutil.copytree(folder, tmp_path / name)

    def finish(copy):
        with FeatureStore(copy) as again:
            getattr(again, method)(*args(copy), **kwargs)
        return observe(copy), stored_keys(copy, online_url)

    old = observe(fresh_copy("old"))
    new, keys = finish(fresh_copy("new"))
    assert (new == old) == (operation == "compact")
    # These commit to the log first. Until they are repeated, or `materialize` runs, the online rows are the old ones.
    allowed = [old, new]
    if operation in ("push", "replace"):
        allowed.append(Seen(new.offline, old.online))

    # A replace has the steps of an ingest and of a push, which are killed at each.
    for point in itertools.count(step=4 if operation == "replace" else 1):
        copy = fresh_copy(str(point))
        process = FORKS.Process(target=victim.die_during, args=(copy, method, args(copy), kwargs, point))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        assert observe(copy) in allowed, f"killed at point {point}"
        assert finish(copy) == (new, keys), f"run again after point {point}"
        assert list((copy / ".featurectl/scratch").iterdir()) == []
    assert point > 0
