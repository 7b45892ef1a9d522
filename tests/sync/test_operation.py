import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest

from featurectl.eventlog import compaction
from featurectl.eventlog.reader import Range
from featurectl.operations import following, origins
from featurectl.platform.errors import FeaturectlError
from featurectl.platform.settings import Settings
from featurectl.platform.workspace import Workspace
from featurectl.project import Project
from featurectl.sync import origins as kinds
from featurectl.sync.rounds import Flags
from harness.server import command
from harness.services import HOST, wait_until
from tests.conftest import run
from tests.support.forked import FORKS
from tests.support.victim import die_during
from tests.sync.projects import EVENTS, VERSIONS, minute
from tests.sync.test_delta import FEED, write
from tests.sync.test_files import csv
from tests.sync.test_sql import INSERT, text

OTHER = f'source other from sql "other" {{ {EVENTS} }}'


def change(orders, kind, amount):
    """Adds an order of this amount to the origin `orders`."""
    if kind == "sql":
        orders.sql("CREATE TABLE IF NOT EXISTS orders (who, amount, at)")
        orders.sql(INSERT, ("a", amount, text(0)))
    elif kind == "delta":
        write(orders.folder / "orders", {amount: amount}, configuration=FEED)
    else:
        file = orders.folder / "orders" / f"{amount}.csv"
        file.parent.mkdir(exist_ok=True)
        file.write_text(csv(amount))
        os.utime(file, (0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sql", "delta", "files"])
def test_a_sync_that_is_killed_at_any_step_has_each_change_once(orders, kind, tmp_path):
    change(orders, kind, 1)
    orders.declare(kind, "orders", VERSIONS if kind == "delta" else EVENTS)
    orders.sync()
    change(orders, kind, 2)
    orders.close()
    saved = shutil.copytree(orders.folder, tmp_path / "saved")
    for point in itertools.count():
        shutil.rmtree(orders.folder)
        shutil.copytree(saved, orders.folder)
        victim = FORKS.Process(target=die_during, args=(orders.folder, "sync", (), {}, point))
        victim.start()
        victim.join()
        orders.sync()
        assert (orders.online(), orders.store.status().sources[0].events) == ((2, 3), 2), point
        orders.close()
        if victim.exitcode != -signal.SIGKILL:
            break
    assert (victim.exitcode, point > 4) == (0, True)


@pytest.mark.parametrize("kind", ["sql", "delta", "files"])
def test_syncs_that_race_with_no_lock_have_each_change_once(orders, kind, monkeypatch):
    change(orders, kind, 1)
    orders.declare(kind, "orders")
    orders.sync()
    change(orders, kind, 2)
    turn = Workspace.turn
    monkeypatch.setattr(Workspace, "turn", lambda self, name: nullcontext() if "sync" in name else turn(self, name))
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda _: orders.store.sync()[0], range(3)))
    assert (sum(report.events for report in reports), orders.online()) == (1, (2, 3))


def test_one_source_that_fails_stops_no_other(orders):
    change(orders, "sql", 1)
    orders.declare("sql", "orders", more=f"{OTHER} source direct {{ {EVENTS} }}")
    result = run(orders.folder, "sync", "other", "orders", "--json", code=1)
    assert [(one["source"], one["events"], bool(one["error"])) for one in json.loads(result.stdout)] == [
        ("other", 0, True),
        ("orders", 1, False),
    ]
    assert "error: source `other`: the database refuses the query: no such table" in result.stderr
    change(orders, "sql", 2)
    with pytest.raises(FeaturectlError, match="source `other`"):
        orders.store.sync()
    assert orders.online() == (2, 3)
    assert "orders  sql          none" in run(orders.folder, "status", code=1).stdout
    assert "is not one that `sync` reads" in run(orders.folder, "sync", "direct", code=1).stderr


def test_held_rows_stay_held_and_pushes_are_taken(orders):
    change(orders, "sql", 1)
    orders.declare("sql", "orders")
    orders.store.push("orders", [{"who": "a", "amount": 4, "at": minute(20)}])
    orders.store.materialize(until=minute(10))
    orders.sync()
    held = orders.store.get_online_features("s", {"who": ["a"]}, at=minute(10))
    assert (orders.online(), held["v__spent"][0].as_py()) == ((2, 5), 1)


def test_status_does_not_wait_for_a_database_that_is_silent(orders, monkeypatch):
    monkeypatch.setattr(origins, "_LAG_SECONDS", 0.2)
    with socket.create_server((HOST, 0)) as silent:
        orders.declare(
            "sql", "orders", settings=f'connections.sql = "postgresql://u@{HOST}:{silent.getsockname()[1]}/d"'
        )
        assert "gave no answer" in orders.lag().error
        assert orders.store.status().problems == []


def test_a_missing_extra_is_named(orders, monkeypatch):
    orders.declare("delta", "orders")
    monkeypatch.setattr(kinds, "find_spec", lambda _: None)
    assert 'pip install ".[delta]"' in orders.refusal()


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://u:p%40ss%20word@h/d",
        "postgresql://h/d?sslmode=require&password=p%40ss%20word",
        "host=h password='p@ss word' user=u",
    ],
)
def test_the_secrets_of_a_connection_are_hidden(address):
    hidden = Settings(connections={"sql": address}).redact(f"{address} was refused for p@ss word")
    assert "ss word" not in hidden
    assert "ss%20word" not in hidden


@pytest.mark.slow
def test_follow_outlives_its_database_and_follows_apply(orders, tmp_path):
    change(orders, "sql", 1)
    orders.declare("sql", "orders")
    out, err = tmp_path / "out", tmp_path / "err"
    with out.open("w") as stdout, err.open("w") as stderr:
        process = subprocess.Popen(command(orders.folder, "sync", "--follow"), stdout=stdout, stderr=stderr)
    try:
        wait_until(lambda: orders.online() == (1, 1), "the first round")
        away = (orders.folder / "shop.db").rename(tmp_path / "away.db")
        wait_until(lambda: "there is no database" in err.read_text(), "the error")
        away.rename(orders.folder / "shop.db")
        change(orders, "sql", 2)
        wait_until(lambda: orders.online() == (2, 3), "the database's return")

        orders.sql("CREATE TABLE other AS SELECT * FROM orders")
        change(orders, "files", 4)
        orders.declare("files", "orders", more=OTHER)
        wait_until(lambda: "2 events into other" in out.read_text() and orders.online() == (3, 7), "the new plan")
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
    assert err.read_text().count("error:") == 1


def test_follow_puts_a_new_view_online_and_ends_when_it_cannot_tell(orders, monkeypatch):
    def tell(report):
        if report.events > 1:
            raise BrokenPipeError

    def has_view():
        return [view.state for view in orders.store.status().views] == ["current", "current"]

    monkeypatch.setattr(following, "_POLL_SECONDS", 0.05)
    change(orders, "sql", 1)
    orders.declare("sql", "orders")
    stop = threading.Event()
    with closing(Project(orders.folder)) as project, ThreadPoolExecutor(1) as pool:
        ended = pool.submit(following.follow, project, [], Flags(), tell, stop)
        try:
            wait_until(lambda: orders.online() == (1, 1), "the first round")
            orders.declare("sql", "orders", more="view w from orders by buyer { most = max(amount) }")
            wait_until(has_view, "the new view")
            orders.sql(INSERT, ("a", 2, text(1)), ("a", 4, text(2)))
            assert isinstance(ended.exception(60), BrokenPipeError)
        finally:
            stop.set()


def test_follow_tidies_the_log_and_gives_up_when_only_a_person_can_help(orders, monkeypatch):
    for name in ("_POLL_SECONDS", "_MERGE_SECONDS", "_DELETE_SECONDS", "_PATIENCE_SECONDS"):
        monkeypatch.setattr(following, name, 0.05)
    monkeypatch.setattr(compaction, "AFTER_PUSH", compaction.THOROUGH)
    change(orders, "sql", 1)
    orders.declare("sql", "orders")
    orders.sync()
    change(orders, "sql", 2)
    told = []
    stop = threading.Event()
    with closing(Project(orders.folder)) as project, ThreadPoolExecutor(1) as pool:
        [source] = project.applied().plan.sources
        ended = pool.submit(following.follow, project, [], Flags(), told.append, stop)
        try:
            wait_until(lambda: told and len(project.logs.open(source).files(Range())) == 1, "the merge")
            wait_until(lambda: any(orders.folder.glob(".featurectl/warehouse/**/unused.json")), "the ledger")
            change(orders, "sql", "much")
            [error] = ended.result(60)
        finally:
            stop.set()
    assert "'much' is not a float" in error.message
    assert [(report.events, bool(report.error)) for report in told] == [(1, False), (0, True)]
