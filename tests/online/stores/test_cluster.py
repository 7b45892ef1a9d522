"""What only Redis Cluster can do wrong."""

import time
from contextlib import closing, contextmanager
from itertools import chain

import pytest

from featurectl import FeatureStore, StoreError
from featurectl.online.stores.base import Writes
from featurectl.online.stores.cluster import ClusterStore
from featurectl.online.stores.opening import open_store
from featurectl.platform.settings import Settings
from harness.services import PASSWORD, free_port, repeating
from tests.conftest import definitions, event, run, values, write_project
from tests.online.test_lost_rows import unrepaired

KEYS = [f"key {number}" for number in range(600)]
ROWS = [key.encode() for key in KEYS]


@pytest.fixture
def store(cluster, tmp_path):
    with closing(open_store(Settings(online_url=cluster.url), tmp_path)) as store:
        yield store


@pytest.fixture
def project(applied, cluster):
    project = applied(definitions("total = sum(x)"), cluster.url)
    project.push("events", [event(key, 1, number) for number, key in enumerate(KEYS)])
    return project


def totals(project, keys=KEYS):
    return [total for (total,) in values(project.get_online_features("s", {"k": keys}))]


@contextmanager
def forgotten(client):
    """As when a replica that was behind takes over."""
    before = {key: client.dump(key) for key in client.scan_iter(count=10_000)}
    yield
    client.flushall()
    for key, value in before.items():
        client.restore(key, 0, value)


def test_rows_are_spread_evenly_and_a_lookup_asks_only_the_shards_that_it_needs(project, cluster):
    def reads():
        return [shard.info("commandstats")["cmdstat_mget"]["calls"] for shard in cluster.shards]

    sizes = [shard.dbsize() for shard in cluster.shards]
    assert max(sizes) < 1.3 * min(sizes)
    assert totals(project) == list(range(600))
    before = reads()
    assert totals(project, KEYS[7:8]) == [7]
    assert sorted(now - then for now, then in zip(reads(), before, strict=True)) == [0, 0, 1]


def test_lookups_are_right_at_every_step_of_a_migration(project, cluster):
    for slot in cluster.filled_slots(0)[:2]:
        for source, target in ((0, 1), (1, 0)):
            for _ in cluster.migrate(slot, source, target):
                assert totals(project, [*KEYS, "unknown"]) == [*range(600), 0]


def test_writes_wait_for_a_migration_and_none_is_lost(project, cluster):
    pushes = []

    def push():
        pushes.append(project.push("events", [event(key, 2, 1) for key in KEYS]))

    with repeating(push, 0):
        for slot in cluster.filled_slots(2)[:6]:
            for _ in chain(cluster.migrate(slot, 2, 1, batch=3), cluster.migrate(slot, 1, 2, batch=3)):
                time.sleep(0.03)
    assert pushes
    assert totals(project) == [number + len(pushes) for number in range(600)]


@pytest.mark.parametrize("shard", range(3))
def test_a_shard_that_has_lost_its_data_is_noticed_and_rebuilt(project, cluster, shard):
    size = sum(shard.dbsize() for shard in cluster.shards)
    cluster.shards[shard].flushall()
    with pytest.raises(StoreError, match="has lost its data"):
        unrepaired(project, KEYS)
    assert totals(project) == list(range(600))
    assert sum(shard.dbsize() for shard in cluster.shards) == size


@pytest.mark.parametrize("shard", range(3))
def test_a_shard_that_goes_back_to_a_dropped_generation_is_noticed_too(project, cluster, shard):
    with forgotten(cluster.shards[shard]):
        project.push("events", [event(key, 2, 1) for key in KEYS])
        project.materialize(rebuild=True)
    with pytest.raises(StoreError, match="has lost its data"):
        unrepaired(project, KEYS)
    assert totals(project) == list(range(1, 601))


@pytest.mark.parametrize("shard", range(3))
def test_an_offset_goes_back_with_a_shard_that_has_lost_its_last_writes(store, cluster, shard):
    def move(old, new):
        return store.swap({b"offset": old}, [Writes([*ROWS, b"offset"], [new] * 601)])

    assert move(b"", b"1")
    with forgotten(cluster.shards[shard]):
        assert move(b"1", b"2")
    assert (store.rewound([b"offset"]), move(b"2", b"3"), move(b"1", b"3")) == ([b"1"], False, True)
    assert store.read_under([b"offset"], ROWS) == [b"3"] * 601


def test_a_writer_that_stalls_cannot_undo_the_one_that_overtook_it(store, monkeypatch):
    def change(value):
        return store.swap({b"offset": b""}, [Writes(ROWS, [value] * 600), Writes([b"offset"], [value])])

    def stall(self, changes):
        if len(changes) > 1:  # It has claimed the record, and is about to write the rows.
            monkeypatch.undo()
            assert change(b"new")
        return set_if(self, changes)

    set_if = ClusterStore._set_if
    monkeypatch.setattr(ClusterStore, "_set_if", stall)
    assert not change(b"old")
    assert store.read_under([b"offset"], ROWS) == [b"new"] * 601


def test_a_switch_that_dies_halfway_leaves_right_answers(project, monkeypatch):
    def die(self, changes):
        if len(changes) > 1 and any(b":head:" in key for guards, _ in changes.values() for key in guards):
            set_if(self, dict(list(changes.items())[::2]))
            raise KeyboardInterrupt
        return set_if(self, changes)

    set_if = ClusterStore._set_if
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ClusterStore, "_set_if", die)
        project.materialize(rebuild=True)
    for _ in range(2):
        assert totals(project) == list(range(600))
        assert [totals(project, [key]) for key in KEYS[:50]] == [[number] for number in range(50)]
        project.gc()


def test_a_wrong_password_is_named_but_not_shown(cluster, tmp_path):
    store = open_store(Settings(online_url=cluster.url.replace(PASSWORD, "swordfish")), tmp_path)
    with pytest.raises(StoreError, match="password") as caught:
        store.read([b"a"])
    assert "swordfish" not in str(caught.value)


def test_any_node_that_the_url_lists_will_do(project, cluster, folder):
    write_project(folder, definitions("total = sum(x)"), cluster.url.replace("@", f"@127.0.0.1:{free_port()},"))
    assert totals(FeatureStore(folder)) == list(range(600))


@pytest.mark.parametrize(
    "setting",
    [
        'online_url = "redis://:12/swordfish@127.0.0.1:1"',
        'online_url = "redis://:sword#fish@127.0.0.1:1"',
        'registry_url = "postgresql://owner:p@ss:swordfish@127.0.0.1:1/db"',
        'registry_url = "postgresql://owner:swordfish@127.0.0.1:port/db"',
    ],
)
def test_a_url_that_would_give_its_password_away_is_refused(folder, setting):
    (write_project(folder, definitions("total = sum(x)")) / "featurectl.toml").write_text(setting)
    error = run(folder, "apply", code=1).stderr
    assert "is not well formed" in error
    assert "fish" not in error
