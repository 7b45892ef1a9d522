"""`loads`, `revert` and `ingest --replace`."""

import json
import random
import warnings
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from featurectl import InputError, NotFoundError
from featurectl.compiler import times
from featurectl.eventlog.duck import connect
from featurectl.eventlog.reader import Range
from featurectl.operations import materialize
from tests.conftest import at, definitions, event, run, values

DAY = 86_400
PROJECT = definitions("total = sum(x)  most = max(x)  latest = last(x)")
KEYS = {"k": ["a", "b"]}
NONE = (0, None, None)
KEYED = """
entity key { k: string }
source events { row: int @key  k: string  x: float  t: timestamp @time }
view v from events by key { total = sum(x) }
service s { use v.* }
"""


@pytest.fixture
def write(folder):
    """Writes a file of events, each given as its key, its day, its `x` and any id."""

    def write(name, *rows):
        lines = [f"{id_},{k},{x},,{at(day * DAY)}\n" for k, day, x, id_, *_ in ((*row, "") for row in rows)]
        (folder / name).write_text("id,k,x,n,t\n" + "".join(lines))
        return folder / name

    return write


def days(since, until):
    return at(since * DAY), at(until * DAY)


def served(store):
    """Returns the online values, which must be those of training."""
    online = values(store.get_online_features("s", KEYS))
    assert online == values(store.get_historical_features("s", pa.table(KEYS | {"t": [at(1_000 * DAY)] * 2}), "t"))
    return online


def log_of(store):
    return store._project.logs.open(store._project.applied().plan.source("events"))


def logged(store):
    """Returns the `x` of each event in the log, in order of size."""
    log = log_of(store)
    return sorted(x for file in log.files(Range()) for x in log.read(file, ["x"])["x"].to_pylist())


def test_a_load_is_taken_back_from_among_others_after_compaction(applied, write, online_url):
    store = applied(PROJECT, online_url)
    first = write("first.csv", ("a", 1, 1), ("b", 40, 2))
    bad = [write("bad.csv", ("a", 2, 100), ("a", 70, 200)), write("worse.csv", ("b", 41, 400))]
    store.ingest("events", first)
    store.push("events", [event("a", 3 * DAY, 4)])
    assert store.ingest("events", bad).load == 2
    store.push("events", [event("b", 39 * DAY, 8)])
    store.ingest("events", write("last.csv", ("a", 4, 16)))
    store.compact(grace="0s")
    store.materialize()
    loads = store.loads("events")
    assert [(load.id, load.events) for load in loads] == [(1, 2), (2, 3), (3, 1)]
    assert loads[1].files == list(map(str, bad))
    assert abs(loads[1].time - datetime.now(UTC)) < timedelta(minutes=5)

    before = log_of(store)
    built = []
    assert (store.revert("events", 2, on_build=built.append).events, built) == (3, [])
    assert served(store) == [(21, 16, 16), (10, 8, 2)]
    assert [view.state for view in store.status().views] == ["current"]
    with connect(store._project.workspace) as duck:  # A join that had started goes on.
        assert duck.fetch_value(f"SELECT count(*) FROM {before.scan(duck, ['x'], Range())}") == 8

    assert store.ingest("events", [first, *bad]).events == 3
    assert [load.id for load in store.loads("events")] == [1, 3, 4]
    for id_ in (1, "3", 4):
        store.revert("events", id_)
    assert served(store) == [(4, 4, 4), (8, 8, 8)]


def test_only_the_files_with_its_events_are_touched(applied, write):
    store = applied(PROJECT)
    for day in (1, 40, 70):
        store.ingest("events", write(f"{day}.csv", ("a", day, day)))
    paths = [file.data.file_path for file in log_of(store).files(Range())]
    store.revert("events", 2)
    assert [file.data.file_path for file in log_of(store).files(Range())] == paths[::2]


def test_it_says_first_that_later_duplicates_go_too(applied, write):
    store = applied(PROJECT)
    store.ingest("events", write("first.csv", ("a", 1, 1, "e1"), ("a", 2, 2, "e2"), ("a", 3, 4, "e3")))
    store.ingest("events", write("other.csv", ("b", 1, 8, "e4")))
    again = write("again.csv", ("a", 1, 1, "e1"), ("a", 2, 2, "e2"))
    assert store.ingest("events", again).events == 0
    assert store.push("events", [event("a", 3 * DAY, 4, id="e3")]).duplicates == 1
    assert store.plan_revert("events", 2).warnings == store.plan_revert("events", 3).warnings == []

    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        store.revert("events", 1)
    assert logged(store) == [1, 2, 4, 8]
    with pytest.warns(UserWarning, match="duplicates of load 1"):
        by_file, by_push = store.revert("events", 1).warnings
    assert ("events (2)" in by_file, f"load 3 ({again})" in by_file, "pushed events (1)" in by_push) == (True,) * 3
    assert store.ingest("events", again).events == 2


def test_a_revert_that_is_cut_short_is_finished_by_the_next_push(applied, write, monkeypatch):
    store = applied(PROJECT)
    store.ingest("events", write("bad.csv", ("a", 1, 100)))
    store.materialize()
    with monkeypatch.context() as patch:
        patch.setattr(materialize, "correct", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.revert("events", 1)
    assert [view.state for view in store.status().views] == ["behind"]
    store.push("events", [event("b", 1, 1)])
    assert served(store) == [NONE, (1, 1, 1)]


def test_a_span_is_replaced_and_comes_back(applied, write):
    store = applied(PROJECT)
    month = write("month.csv", ("a", 1, 1, "e1"), ("a", 2, 2, "e2"), ("a", 3, 4, "e3"))
    day = write("day.csv", ("b", 2.5, 8))
    store.ingest("events", [month, day])
    store.push("events", [event("b", 2 * DAY, 16)])
    mended = write("mended.csv", ("a", 2, 32, "e2"), ("b", 2, 16))
    for removed in (3, 2):
        result = store.ingest("events", mended, replace=days(2, 3))
        assert (result.events, result.removed, result.duplicates, result.online) == (2, removed, 0, True)
        assert served(store) == [(37, 32, 4), (16, 16, 16)]
    assert store.ingest("events", [month, mended]).events == 0
    assert store.loads("events")[1].replace == days(2, 3)

    store.compact(grace="0s")
    assert store.revert("events", 2).restored == 0  # The later one still covers the span.
    assert logged(store) == [1, 4, 16, 32]
    assert store.revert("events", 3).restored == 3
    assert served(store) == [(7, 4, 4), (24, 16, 8)]
    assert store.ingest("events", day).events == 0


def test_a_file_that_reaches_beyond_the_span_counts_once(applied, write):
    store = applied(PROJECT)
    month = write("month.csv", ("a", 1, 1), ("a", 2, 2), ("a", 3, 4))
    store.push("events", [event("b", 2 * DAY, 100)])
    for _ in range(2):
        with pytest.warns(UserWarning, match="outside the span"):
            store.ingest("events", month, replace=days(2, 3))
        assert logged(store) == [1, 2, 4]
    with pytest.raises(InputError, match="line 2.*other flags"):
        store.ingest("events", month, replace=days(2, 3), nulls=["1"])
    assert store.ingest("events", month, replace=days(0, 9), nulls=["2"]).events == 3
    assert served(store) == [(5, 4, 4), NONE]


def test_a_file_that_was_read_again_for_a_span_can_be_ingested_after_its_revert(applied, write):
    store = applied(PROJECT)
    month = write("month.csv", ("a", 1, 1, "e1"), ("a", 2, 2, "e2"))
    store.ingest("events", month)
    with pytest.warns(UserWarning, match="outside the span"):
        store.ingest("events", month, replace=days(2, 3))
    with pytest.warns(UserWarning, match="outside the span.*duplicates of load 1.*files of load 2"):
        store.revert("events", 1)
    assert (store.ingest("events", month).events, logged(store)) == (1, [1, 2])


def test_what_has_been_logged_again_or_reverted_does_not_come_back(applied, write):
    store = applied(PROJECT)
    again = write("again.csv", ("a", 1, 1))
    store.ingest("events", again)
    store.ingest("events", write("reverted.csv", ("a", 2, 2)))
    store.push("events", [event("a", 3 * DAY, 4, id="e1"), event("a", 4 * DAY, 8)])
    assert store.ingest("events", write("empty.csv"), replace=days(0, 9)).removed == 4
    assert served(store) == [NONE, NONE]
    assert store.ingest("events", again).events == 1
    store.push("events", [event("a", 3 * DAY, 16, id="e1")])
    store.revert("events", 2)
    assert store.revert("events", 3).restored == 1
    assert logged(store) == [1, 8, 16]


def test_what_stayed_out_for_another_load_comes_back_with_its_revert(applied, write):
    store = applied(PROJECT)
    month = write("month.csv", ("a", 1, 1), ("a", 2, 2))
    store.ingest("events", [month, write("other.csv", ("b", 3, 4, "e1"))])
    store.ingest("events", write("empty.csv"), replace=days(0, 9))
    store.ingest("events", [month, write("changed.csv", ("b", 3, 8, "e1"))])
    assert (store.revert("events", 2).restored, logged(store)) == (0, [1, 2, 8])
    store.erase("key", {"k": "a"})
    store.compact(grace="0s")
    assert store.plan_revert("events", 3).replaced == 1
    assert (store.revert("events", 3).restored, served(store)) == (1, [NONE, (4, 4, 4)])


def test_a_file_that_was_replaced_and_ingested_again_outlasts_the_revert_of_both(applied, write):
    store = applied(PROJECT)
    month = write("month.csv", ("a", 1, 1), ("a", 2, 2))
    store.ingest("events", month)
    store.ingest("events", write("empty.csv"), replace=days(0, 9))
    store.ingest("events", month)
    for id_ in (2, 3):
        store.revert("events", id_)
        assert logged(store) == [1, 2]


def test_twins_that_were_each_replaced_come_back_as_one(applied, write):
    store = applied(PROJECT)
    for _ in range(2):
        store.push("events", [event("a", DAY, 1, id="e1")])
        store.ingest("events", write("empty.csv"), replace=days(0, 9))
    assert [store.revert("events", id_).restored for id_ in (1, 2)] == [0, 1]
    assert served(store) == [(1, 1, 1), NONE]


def test_replaced_events_are_kept_for_a_month(applied, write, monkeypatch):
    store = applied(PROJECT)
    store.push("events", [event("a", DAY, 1)])
    store.ingest("events", write("mended.csv", ("a", 1, 2)), replace=days(1, 2))
    later = times.now() + 31 * times.DAY
    monkeypatch.setattr(times, "now", lambda: later)
    store.compact(grace="0s")
    log = log_of(store)
    assert len(log.storage.walk(f"{log.folder}/data")) == 1
    with pytest.warns(UserWarning, match=r"replaced \(1\) do not come back"):
        store.revert("events", 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_corrections_leaves_what_the_standing_loads_say(seed, applied, write):
    chance = random.Random(seed)
    store = applied(PROJECT)
    history = {}
    for step in range(14):
        standing = [id_ for id_ in history if isinstance(id_, int)]
        kind = chance.choice(["ingest", "push", "replace", "replace", *["revert"] * min(len(standing), 2)])
        since, until = sorted(chance.sample(range(20, 50), 2))
        rows = [(chance.choice("ab"), chance.uniform(since, until), 10 * step + index) for index in range(4)]
        if kind == "revert":
            reverted = chance.choice(standing)
            store.revert("events", reverted)
            del history[reverted]
        elif kind == "push":
            store.push("events", [event(k, day * DAY, x) for k, day, x in rows])
            history[f"push {step}"] = (rows, 0, 0)
        else:
            span = days(since, until) if kind == "replace" else None
            load = store.ingest("events", write(f"{step}.csv", *rows), replace=span).load
            history[load] = (rows, since, until) if span else (rows, 0, 0)
            store.compact(grace="0s")
        expected = []
        for rows, since, until in history.values():
            expected = [row for row in expected if not since <= row[1] < until] + rows
        assert logged(store) == sorted(x for _, _, x in expected)
        if kind != "ingest":
            served(store)


def test_snapshots_are_taken_back(applied, folder):
    def snapshot(day, *rows):
        paths = [folder / f"{row}.csv" for row in rows]
        for path, row in zip(paths, rows, strict=True):
            path.write_text(f"row,k,x,t\n{row},{at(0)}\n")
        return store.ingest("events", paths, snapshot=True, time=at(day * DAY))

    store = applied(KEYED)
    snapshot(1, "1,a,1")
    assert snapshot(1, "1,a,1", "2,a,2").duplicates == 1  # A file that has come before is part of the table too.
    assert snapshot(1, "1,a,1", "2,a,2").load is None
    bad = snapshot(2, "1,b,4", "3,b,8")
    assert (bad.events, bad.duplicates) == (3, 0)
    store.revert("events", bad.load)
    assert served(store) == [(3,), (0,)]

    snapshot(3, "1,a,1", "2,a,2")
    with pytest.warns(UserWarning, match=r"unchanged rows \(1\).*snapshots of load 4"):
        store.revert("events", 2)
    assert snapshot(3, "1,a,1", "2,a,2").events == 1

    leaned_on = snapshot(5, "1,a,16", "2,a,2").load
    snapshot(4, "1,a,32", "2,a,2")  # It is the next load, and does change that row.
    snapshot(6, "1,a,16", "2,a,2")
    [warning] = store.plan_revert("events", leaned_on).warnings
    assert "unchanged rows (1)" in warning


def test_many_loads_leave_the_metadata_small(applied, write):
    store = applied(PROJECT)
    for day in range(11):
        store.ingest("events", write("day.csv", ("a", day, 1)))
    log = log_of(store)
    assert (len(log.loads.paths), len(store.loads("events"))) == (3, 11)
    assert len(log._table.properties) < 20


def test_slips_are_refused(applied, write):
    store = applied(PROJECT)
    file = write("day.csv", ("a", 1, 1))
    store.ingest("events", file)
    for span, fault in [
        (days(2, 1), "holds no time"),
        (days(1, 1), "holds no time"),
        ((at(0), None), "give two times"),
        ("1970-01-01..1970-01-03", "give two times"),
        ((at(0), "soon"), "soon"),
    ]:
        with pytest.raises(InputError, match=fault):
            store.ingest("events", file, replace=span)
    with pytest.raises(InputError, match="no file is given"):
        store.ingest("events", [], replace=days(0, 9))
    with pytest.raises(InputError, match="line 2"):
        store.ingest("events", write("bad.csv", ("a", 1, "x")), replace=days(0, 9))
    assert logged(store) == [1]
    for id_ in (0, 2, "first", 10**30):
        with pytest.raises(NotFoundError, match="has no load"):
            store.revert("events", id_)
    store.revert("events", 1)
    with pytest.raises(InputError, match="reverted already"):
        store.revert("events", 1)


@pytest.mark.slow
def test_the_commands(applied, write, folder):
    store = applied(PROJECT)
    store.ingest("events", write("first.csv", ("a", 0.99, 1, "e1"), ("a", 1.99, 2, "e2")))
    store.ingest("events", write("again.csv", ("a", 1.99, 2, "e2")))
    mended = write("mended.csv", ("a", 1, 4))
    berlin = ["--replace", "1970-01-02..1970-01-03", "--timezone", "Europe/Berlin"]
    assert "Removed 1 event" in run(folder, "ingest", "events", mended, *berlin).stdout
    assert "FROM..TO" in run(folder, "ingest", "events", mended, "--replace", "1970-01-02", code=1).stderr
    assert "--replace 1970-01-01T23:00:00Z..1970-01-02T23:00:00Z" in run(folder, "loads", "events").stdout
    listed = json.loads(run(folder, "loads", "events", "--json").stdout)["loads"]
    assert [(load["id"], load["events"]) for load in listed] == [(1, 2), (2, 0), (3, 1)]

    refusal = run(folder, "revert", "events", 1, code=1).stderr
    assert ("duplicates" in refusal, "--yes" in refusal, logged(store)) == (True, True, [2, 4])
    assert "put back 1" in run(folder, "revert", "events", 3, "--yes").stdout
    assert served(store) == [(3, 2, 2), NONE]


def test_skew_does_not_take_a_correction_for_a_fault(applied, write, monkeypatch):
    monkeypatch.setenv("FEATURECTL_LOG_SAMPLE_RATE", "1")
    store = applied(definitions("total = sum(x)"))
    store.ingest("events", write("bad.csv", ("a", 1, 100)))
    store.materialize()
    served(store)
    store.revert("events", 1)
    served(store)
    store.close()
    report = store.skew("s")
    assert (report.causes, report.alarms) == ({"corrected": 1}, [])


def as_format_1(store, spans):
    """Has the log record its loads as the first release did: by each file's digest, a span of positions."""

    def rewrite(log):
        with log._table.transaction() as transaction:
            transaction.remove_properties("featurectl.loads")
            transaction.set_properties({f"featurectl.file.{digest}": span for digest, span in spans.items()})

    store._project.logs.commit(log_of(store).source, rewrite)


@pytest.mark.parametrize("arrived", ["", "came: timestamp @arrived"])
def test_it_says_first_if_the_events_of_a_load_of_format_1_may_be_pushes(arrived, applied, folder):
    """The second, third and fourth had only duplicates. The third was recorded with the same span as the fifth."""
    store = applied(PROJECT.replace("@time", f"@time  {arrived}"))
    with warnings.catch_warnings(action="ignore"):
        store.push("events", [event("a", DAY, 1)])
        store.push("events", [event("b", 2 * DAY, 2), event("b", 3 * DAY, 4)])
        store.push("events", [event("a", 4 * DAY, 8), event("a", 5 * DAY, 16)])
    empty = folder / "empty.csv"
    empty.write_text("id,k,x,n,t,came\n")
    store.ingest("events", empty, replace=days(8, 9))
    as_format_1(store, {"first": "0 1", "second": "1 3", "third": "3 5", "fourth": "3 4", "fifth": "3 5"})
    assert [load.events for load in store.loads("events")] == [1, 2, 0, 0, 2]
    assert not any("its own" in warning for warning in store.plan_revert("events", 1).warnings)
    said = r"load 2 \(2, with times from 1970-01-03.* to 1970-01-04.*\) may not be its own"
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=said):
        store.revert("events", 2)
    assert logged(store) == [1, 2, 4, 8, 16]

    store.ingest("events", empty, replace=days(2, 4))
    [warning] = store.plan_revert("events", 2).warnings
    assert "may not be its own" in warning


def test_the_loads_of_format_1_are_listed_and_reverted(applied, write):
    """The second had nothing but duplicates, and was recorded with the positions that two pushes then took."""
    store = applied(PROJECT)
    file = write("first.csv", ("a", 1, 1, "e1"), ("a", 2, 2, "e2"))
    store.ingest("events", file)
    for x in (4, 8):
        store.push("events", [event("b", x, x)])
    store.ingest("events", write("fourth.csv", ("b", 3, 16)))
    [first] = log_of(store).loads.by_id[1].files[0].digests
    as_format_1(store, {first: "0 2", f"{first}.flags": "0 2", "second": "2 4", "third": "4 9", "fourth": "4 5"})
    listed = [(load.id, load.events, len(load.files), load.time is not None) for load in store.loads("events")]
    assert listed == [(1, 2, 1, True), (2, 0, 1, False), (3, 0, 1, False), (4, 1, 1, True)]

    assert [store.revert("events", id_).events for id_ in (2, 3)] == [0, 0]
    with pytest.warns(UserWarning, match="may have been dropped as duplicates"):
        assert store.revert("events", 1).events == 2
    assert store.ingest("events", file).load == 5
    assert logged(store) == [1, 2, 4, 8, 16]
    assert not any(name.startswith("featurectl.file.") for name in log_of(store)._table.properties)
