"""The gate's rules for versions: what is a bad row, what a delete needs, and the order of an origin's commits."""

import pyarrow as pa
import pytest

from featurectl import FeatureStore
from featurectl.compiler.plan import CHANGED, DELETED
from featurectl.compiler.times import SECOND, now
from featurectl.eventlog import gate, versions
from featurectl.eventlog.duck import connect
from featurectl.eventlog.reader import POSITION, Range
from featurectl.kernels.columns import TIME
from featurectl.platform.errors import InputError
from tests.conftest import at, definitions, write_project

SOURCE = """
entity key { k: string }
source events { r: string @key  k: string  x: float  t: timestamp @time  c: timestamp @changed  gone: bool @deleted }
"""
KEYED = definitions("total = sum(x)", SOURCE)


def version(r, changed, x=1.0, **more):
    return {"r": r, "k": "a", "x": x, "t": at(0), "c": at(changed), **more}


def log_of(store):
    project = store._project
    return project.logs.open(project.applied().plan.source("events"))


def logged(store, *names):
    """The log's events in the order of their positions: each one's key, second of change and `x`, or "gone"."""
    log = log_of(store)
    names = names or ("r", CHANGED, "x", DELETED)
    with connect(store._project.workspace) as duck:
        events = log.scan(duck, [*names, POSITION], Range())
        if events is None:
            return []
        r, changed, x, deleted = map(log.field, names)
        found = duck.fetch(f"SELECT {r}, epoch({changed}), {x}, {deleted} FROM {events} ORDER BY {log.field(POSITION)}")
    rows = zip(*(column.to_pylist() for column in found.columns), strict=True)
    return [(r, changed, "gone" if deleted else x) for r, changed, x, deleted in rows]


def csv(folder, name, text):
    path = folder / name
    path.write_text(text.replace(" ", "\n") + "\n")
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": None}, "column `r`: null is not allowed: every version needs its row's `@key`"),
        ({"r": " "}, "column `r`: ' ' is not allowed"),
        ({"c": at(now() // SECOND + 86_400)}, "column `c`: .* is in the future"),
        ({"t": None}, "column `t`: null is not allowed: every event needs a time"),
        ({"t": None, "c": None, "gone": True}, "column `c`: null is not allowed: a delete needs its time"),
    ],
)
def test_a_row_that_cannot_be_a_version_is_bad(applied, change, message):
    store = applied(KEYED)
    with pytest.raises(InputError, match=f"row 2, {message}"):
        store.push("events", [version("a", 1), version("b", 1) | change])
    assert logged(store) == []


def test_a_delete_needs_only_its_key_and_its_change(applied, folder):
    store = applied(KEYED)
    results = [
        store.push("events", [version("a", 1)]),
        store.push("events", [{"r": "a", "c": at(2), "gone": True}]),
        store.push("events", pa.table({"r": ["b"], "c": [at(3)], "gone": [True]})),
        store.ingest("events", csv(folder, "gone.csv", "r,c,gone,note c,1970-01-01T00:00:04Z,true,why")),
        store.ingest("events", csv(folder, "none.csv", "r,c,gone")),
        store.ingest("events", csv(folder, "gone.jsonl", '{"r":"d","c":"1970-01-01T00:00:05Z","gone":true}')),
    ]
    assert [warning for result in results for warning in result.warnings] == []
    assert logged(store) == [("a", 1, 1), *((r, second, "gone") for second, r in enumerate("abcd", 2))]


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        ("r,c,gone a,1970-01-02,true b,1970-01-02,false", "t"),
        ("r,t,c,gone a,1970-01-02,1970-01-02,true b,1970-01-02,1970-01-02,false", "k"),
        ("r,k,x,t,c,is_removed a,a,1,1970-01-02,1970-01-02,true", "gone"),
    ],
)
def test_other_versions_need_their_columns(applied, folder, text, lacking):
    store = applied(KEYED)
    with pytest.raises(InputError, match=f"has no column `{lacking}`"):
        store.ingest("events", csv(folder, "short.csv", text), skip_bad_rows=True)
    assert logged(store) == []


def test_a_file_may_overlap_earlier_versions(applied, folder):
    store = applied(KEYED)
    rows = "r,k,x,t,c a,a,1,1970-01-01,1970-01-01"
    store.ingest("events", csv(folder, "first.csv", rows))
    assert store.ingest("events", csv(folder, "second.csv", f"{rows} b,a,2,1970-01-01,1970-01-01")).events == 2


def test_a_key_is_spelled_with_care(applied, folder):
    store = applied(KEYED)
    with pytest.raises(InputError, match="line 2, column `r`"):
        store.ingest("events", csv(folder, "sheet.csv", "r,k,x,t,c 1.23457E+15,a,1,1970-01-01,1970-01-01"))


def test_an_id_beside_a_key_drops_a_replay(applied):
    store = applied(KEYED.replace("k: string  x", "id: int @id  k: string  x"))
    first = version("a", 1, id=1)
    store.push("events", [first, version("a", 1, x=2.0, id=2)])
    assert store.push("events", [first]).duplicates == 1
    assert logged(store) == [("a", 1, 1), ("a", 1, 2)]
    with pytest.raises(InputError, match="differs from") as refusal:
        store.push("events", [first | {"x": 3.0}])
    assert "`@key`" in refusal.value.hint


ROLE_CHANGES = [
    (KEYED.replace("r: string @key  k: string", "r: string  k: string @key"), "@key column cannot change from r to k"),
    (KEYED.replace(" @changed", ""), "@changed column cannot change from c to none"),
    (KEYED.replace(" @deleted", ""), "@deleted column cannot change from gone to none"),
    (KEYED.replace(" @key", "").replace(" @changed", "").replace(" @deleted", ""), "@key column cannot change"),
]


def test_only_an_empty_log_adapts_to_other_roles(applied, folder):
    for text, _ in ROLE_CHANGES:
        applied(text)
    store = applied(KEYED)
    store.push("events", [version("a", 1, gone=False)])
    assert logged(store) == [("a", 1, 1)]
    for text, reason in ROLE_CHANGES:
        with FeatureStore(write_project(folder, text)) as other, pytest.raises(InputError, match=reason):
            other.apply()


def test_an_empty_log_may_lose_its_key(applied):
    applied(KEYED)
    unkeyed, _ = ROLE_CHANGES[-1]
    store = applied(unkeyed)
    store.push("events", [version("a", 1, gone=True), version("a", 2, gone=True)])
    assert store.get_online_features("s", {"k": ["a"]})["v__total"].to_pylist() == [2]


def test_a_source_may_gain_a_new_column_for_its_deletes(applied):
    applied(KEYED.replace("gone: bool @deleted", "")).push("events", [version("a", 1)])
    store = applied(KEYED)
    store.push("events", [version("a", 2, gone=True)])
    assert logged(store) == [("a", 1, 1), ("a", 2, "gone")]


def test_an_origins_changes_take_effect_in_the_order_of_their_commits(applied):
    store = applied(KEYED)
    store.push("events", [version("a", 10), version("b", 50), version("b", 50, x=2.0), version("b", 40, x=3.0)])
    log = log_of(store)
    given = pa.Table.from_pylist(
        [version(r, own, gone=False) for r, own in zip("aaabc", (10, 15, 30, 5, 5), strict=True)]
    )
    events, _ = gate.validate(log.source, {name: given[name].chunk(0) for name in given.column_names}, now())
    with connect(store._project.workspace) as duck:
        ordered = versions.in_commit_order(duck, log, events, pa.array(map(at, (20, 25, 35, 45, 55)), TIME))
        newest = versions.newest_versions(duck, log, events)
    assert ordered[CHANGED].to_pylist() == [at(20), at(25), at(30), at(50), at(5)]
    assert newest.schema == events.schema
    assert newest.sort_by("r")["x"].to_pylist() == [1, 2]
