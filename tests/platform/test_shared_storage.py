"""A project whose registry and catalog are on PostgreSQL, whose warehouse is on S3, and whose rows are on a cluster."""

import json
import os
import signal
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.fs import FileSelector
from pyiceberg.catalog.sql import SqlCatalog

from featurectl import FeatureStore, StoreError
from featurectl.demo import flights
from featurectl.eventlog import datafiles
from featurectl.platform.workspace import Workspace
from harness.postgres import postgres
from harness.services import PASSWORD, repeating
from tests.conftest import at, definitions, event, run, values, write_project
from tests.support.shared_storage import S3, s3_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shared storage")]


class Servers(NamedTuple):
    s3: S3
    postgres_url: str
    postgres: subprocess.Popen


@pytest.fixture(scope="module")
def servers():
    with s3_server() as s3, postgres() as (url, process):
        yield Servers(s3.wait(), url, process)


@pytest.fixture
def s3(servers, cluster, monkeypatch):
    s3, url, _ = servers
    settings = {
        "project": f"p{uuid.uuid4().hex}",
        "registry_url": url,
        "catalog_url": url,
        "online_url": cluster.url,
        "warehouse": "s3://lake/feature store",
        "warehouse_options": json.dumps(s3.options),
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"FEATURECTL_{name.upper()}", value)
    return s3


def stored(s3):
    found = s3.files.get_file_info(FileSelector("lake/feature store", recursive=True))
    return [info.path for info in found if info.is_file]


def test_the_flights_keep_their_values_through_a_slot_migration(s3, cluster, folder, tmp_path):
    result = flights.run_demo(folder, lambda _: None)
    assert (result.flights, result.mismatches) == (336_776, 0)
    assert result.compared > 100_000
    assert not [path for pattern in ("*.db", "*.parquet") for path in (folder / ".featurectl").rglob(pattern)]
    assert any(path.endswith(".parquet") for path in stored(s3))

    (tmp_path / "elsewhere").mkdir()
    store = FeatureStore(tmp_path / "elsewhere")  # Another machine has nothing but the settings.
    request = pq.read_table(folder / "data/spine.parquet").group_by(flights.KEYS).aggregate([]).to_pydict()
    request["scheduled_at"] = flights.INSTANT
    lookups = []

    def look_up():
        lookups.append(store.get_online_features("delay_risk", request, at=flights.INSTANT))

    look_up()
    with repeating(look_up, 0):
        slots = cluster.filled_slots(0)[:4]
        for slot in slots:
            for _ in cluster.migrate(slot, 0, 2, batch=10):
                time.sleep(0.02)
    look_up()
    assert len(lookups) > 3
    assert all(table == lookups[0] for table in lookups)
    assert flights.compare(store, pq.read_table(folder / "data/spine.parquet"), flights.INSTANT) == (result.compared, 0)
    for slot in slots:
        list(cluster.migrate(slot, 2, 0, batch=1_000))


def test_machines_write_side_by_side_then_compact_and_erase(s3, tmp_path):
    text = definitions("total = sum(x)")
    stores = [FeatureStore(write_project(tmp_path / name, text)) for name in "ab"]
    stores[0].apply()

    def push(store):
        for second in range(3):
            store.push("events", [event("kept", second, 1), event("erased-key", second, 1)])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(push, stores))
    assert values(stores[1].get_online_features("s", {"k": ["kept", "erased-key"]})) == [(6,), (6,)]
    assert stores[1].compact(grace="0s")[0].files_merged_away == 5
    assert stores[0].erase("key", {"k": "erased-key"}).events == {"events": 6}
    [file] = [path for path in stored(s3) if Workspace(tmp_path).settings.project in path and ".parquet" in path]
    assert set(pq.read_table(file, filesystem=s3.files)["k"].to_pylist()) == {"kept"}

    s3.files.delete_file(file)
    assert "cannot be read: it is missing" in run(tmp_path / "a", "materialize", "--rebuild", code=1).stderr


def test_threads_that_share_a_file_each_read_their_own_part(s3, applied, monkeypatch):
    monkeypatch.setattr(datafiles, "_ROW_GROUP_ROWS", 500)
    store = applied(definitions("total = sum(n)"))
    count = 20_000
    store.push("events", {"k": ["a"] * count, "n": list(range(count)), "t": list(map(at, range(count)))})
    assert values(store.get_online_features("s", {"k": "a"})) == [(sum(range(count)),)]


def test_a_turn_is_waited_for_on_another_machine(s3, tmp_path):
    here = Workspace(write_project(tmp_path / "a", ""))
    there = Workspace(write_project(tmp_path / "b", ""))
    order = []

    def take():
        with there.turn("online"):
            order.append("there")

    with here.turn("online"):
        other = threading.Thread(target=take)
        other.start()
        other.join(0.3)
        order.append("here")
    other.join()
    assert order == ["here", "there"]


def test_lookups_go_on_while_the_registry_hangs(s3, servers, applied):
    store = applied(definitions("total = sum(x)"))
    store.push("events", [event("a", 1, 2)])
    store.get_online_features("s", {"k": "a"})
    server = psutil.Process(servers.postgres.pid)
    processes = [server, *server.children()]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(1.1)
        assert values(store.get_online_features("s", {"k": "a"})) == [(2,)]
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def test_a_model_is_kept_in_the_bucket_and_scored_elsewhere(s3, folder, tmp_path):
    from tests.inference_hooks.conftest import NOW, Net, assert_scores, direct, matrix, offline, open_shop, request

    store, asked = open_shop(folder), request(50)
    store.register_model("net", Net(), "shop", offline(store, asked))
    with FeatureStore(write_project(tmp_path / "elsewhere", "")) as other:
        assert_scores(other.score("net", asked, at=NOW), direct(Net(), matrix(offline(store, asked))))


def test_an_external_table_in_the_bucket(s3, servers, applied, monkeypatch):
    options = s3.options | {"uri": servers.postgres_url.replace(":", "+psycopg:", 1), "warehouse": "s3://lake/mine"}
    monkeypatch.setenv("FEATURECTL_LAKE_OPTIONS", json.dumps(options))
    catalog = SqlCatalog("default", **options, **{"s3.region": "us-east-1"})
    catalog.create_namespace("shop")
    rows = pa.table({"k": ["a", "a"], "t": [at(1), at(2)]})
    catalog.create_table("shop.events", rows.schema).append(rows)
    source = 'entity key { k: string }\nsource events from iceberg "shop.events" { k: string  t: timestamp @time }'
    assert values(applied(definitions("events = count()", source)).get_online_features("s", {"k": "a"})) == [(2,)]


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("registry_url", "the registry failed: .*password authentication failed"),
        ("catalog_url", "the log's catalog failed: .*password authentication failed"),
        ("warehouse_options", "the warehouse s3://lake failed"),
    ],
)
def test_a_refusal_names_its_setting_and_no_password(s3, applied, monkeypatch, setting, error):
    name = f"FEATURECTL_{setting.upper()}"
    monkeypatch.setenv(name, os.environ[name].replace(PASSWORD, "swordfish"))
    with pytest.raises(StoreError, match=error) as caught:
        applied(definitions("total = sum(x)"))
    assert f"`{setting}`" in caught.value.hint
    assert "swordfish" not in str(caught.value)
