"""Redis users with few rights, and clusters whose nodes come and go."""

from pathlib import Path

import pytest

from featurectl import FeatureStore, StoreError
from featurectl.online.stores import connections
from harness.services import HOST, PASSWORD, redis_client, redis_server, wait_until
from tests.conftest import definitions, event, values
from tests.online.test_lost_rows import KEYS, WINDOW, evict, fill, totals, unrepaired
from tests.support.shared_storage import redis_cluster


@pytest.fixture(params=["one server", "cluster"])
def as_user(request):
    """Gives a function that makes a user with some rights and returns its URL, and a client of each server."""

    def make(rights):
        for server in servers:
            server.execute_command("ACL", "SETUSER", "app", "reset", "on", f">{PASSWORD}", *rights.split())
        return user_url

    if request.param == "cluster":
        cluster = request.getfixturevalue("cluster")
        servers = cluster.shards
        user_url = cluster.url.replace("//:", "//app:")
        yield make, servers
        for shard in servers:
            shard.config_resetstat()
    else:
        with redis_server() as url:
            servers = [redis_client(url)]
            user_url = url.replace("//", f"//app:{PASSWORD}@").removesuffix("0") + "1"
            yield make, servers


@pytest.mark.parametrize("grant", ["all but dangerous", "least"])
def test_a_user_who_may_not_see_the_policy_works_and_still_notices_evictions(applied, folder, as_user, grant):
    make, servers = as_user
    store = fill(applied(WINDOW, make(connections.ACL if grant == "least" else "~* +@all -@dangerous")))
    with FeatureStore(folder, collocate=["v"]) as near:
        store.erase("key", {"k": KEYS[0]})
        wait_until(lambda: near.collocated()["v"].is_live, "the replica")
        assert totals(store, KEYS[:2]) == totals(near, KEYS[:2]) == [0, 1]
    assert store.status().problems == []
    evict(servers[-1])
    with pytest.raises(StoreError, match="has lost rows"):
        unrepaired(store, KEYS)
    assert sum(totals(store, KEYS)) == len(KEYS) - 1


def test_a_user_with_too_few_rights_is_told_the_documented_grant(applied, as_user):
    make, _ = as_user
    with pytest.raises(StoreError, match="grant its user") as caught:
        applied(WINDOW, make("~* +@all -@dangerous -zadd"))
    manual = " ".join((Path(__file__).parents[3] / "docs/how-to/storage.md").read_text().split())
    assert caught.value.hint.split("`")[1] in manual


def test_lookups_and_pushes_go_on_when_the_first_node_is_taken_out_of_the_cluster(applied, folder):
    with redis_cluster() as cluster:
        store = applied(definitions("total = sum(x)"), cluster.url)
        store.push("events", [event(key, 1, 1) for key in KEYS[:300]])
        assert totals(store, KEYS[:300]) == [1] * 300

        first, second, _ = [cluster.ask(shard, "CLUSTER", "MYID") for shard in range(3)]
        wait_until(cluster._agree, "the shards to agree")
        slots = range(16_384 // 3)
        for shard, state in ((1, ("IMPORTING", first)), (0, ("MIGRATING", second))):
            set_slots(cluster.shards[shard], slots, *state)
        for slot in cluster.filled_slots(0):
            keys = cluster.ask(0, "CLUSTER", "GETKEYSINSLOT", slot, 10_000)
            cluster.ask(0, "MIGRATE", HOST, cluster.ports[1], "", 0, 5_000, "AUTH", PASSWORD, "KEYS", *keys)
        for shard in (1, 2):
            set_slots(cluster.shards[shard], slots, "NODE", second)
            cluster.ask(shard, "CLUSTER", "FORGET", first)
        cluster.ask(0, "CLUSTER", "RESET", "SOFT")  # As `redis-cli --cluster del-node` ends.

        assert totals(store, KEYS[:300]) == [1] * 300
        store.push("events", [event(key, 2, 1) for key in KEYS[:300]])
        assert values(store.get_online_features("s", {"k": KEYS[:300]})) == [(2,)] * 300
        with FeatureStore(folder) as new, pytest.raises(StoreError, match="has left its cluster"):
            totals(new, "a")


def set_slots(shard, slots, *state):
    with shard.pipeline(transaction=False) as pipeline:
        for slot in slots:
            pipeline.execute_command("CLUSTER", "SETSLOT", slot, *state)
        pipeline.execute()
