"""Events that come twice count once, or are refused. None is dropped or doubled in silence."""

import json
import random
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurectl import InputError
from tests.conftest import at, definitions, event, run, values
from tests.operations.test_ingest import logged

START = at(10**9)
NO_ID = "entity key { k: string }\nsource events { k: string  x: float  t: timestamp @time }"
FEATURES = "c = count()  total = sum(x)"


def csv(folder, name, rows, header="k,x,t"):
    (folder / name).write_text("".join(f"{line}\n" for line in [header, *rows]))
    return folder / name


def export(numbers):
    return [f"u{n % 7},{n % 3 or ''},{START + timedelta(hours=n)}" for n in numbers]


def test_a_corrected_file_is_refused_and_shows_a_row_that_differs(applied, folder):
    store = applied(definitions(FEATURES))
    rows = [f"e{n},a,{n},,2025-03-01" for n in range(5)]
    store.ingest("events", csv(folder, "first.csv", rows, "id,k,x,n,t"))
    before = logged(folder)
    corrected = [*rows[:3], "e3,a,30,,2025-03-01", "e4,a,4,1,2025-03-01", "e5,a,5,,2025-03-01"]
    said = run(folder, "ingest", "events", csv(folder, "second.csv", corrected, "id,k,x,n,t").name, code=1).stderr
    assert "second.csv, line 5, column `x`: 30.0 differs from 3.0 in an earlier event" in said
    assert "('e3', 2025-03-01T00:00:00Z)" in said
    assert "--replace" in said
    assert logged(folder) == before

    result = store.ingest("events", folder / "second.csv", skip_bad_rows=True)
    assert (result.events, result.duplicates, result.bad_rows) == (1, 3, 2)
    kept = [json.loads(line) for line in Path(result.bad_rows_file).read_text().splitlines()]
    assert [(row["line"], row["column"], row["text"]) for row in kept] == [
        (5, "x", corrected[3]),
        (6, "n", corrected[4]),
    ]
    assert [row["x"] for row in logged(folder)] == [0, 1, 2, 3, 4, 5]


def test_twins_that_differ_are_refused_within_one_command_and_by_a_push(applied, folder):
    store = applied(definitions(FEATURES))
    one = csv(folder, "one.csv", ["e,a,1,,2025-03-01"], "id,k,x,n,t")
    other = csv(folder, "other.csv", ["short", "f,a,1,,2025-03-01", "e,b,1,,2025-03-01"], "id,k,x,n,t")
    with pytest.raises(InputError, match="row 2, column `x`: null differs from 1.0"):
        store.push("events", [event("a", 1, 1, id="e"), event("a", 1, None, id="e")])
    assert logged(folder) == []
    result = store.ingest("events", [one, other], skip_bad_rows=True)
    kept = [json.loads(line) for line in Path(result.bad_rows_file).read_text().splitlines()]
    assert [(row["line"], row["column"]) for row in kept] == [(2, ""), (4, "k")]
    with pytest.raises(InputError, match="row 1, column `x`: 2.0 differs from 1.0"):
        store.push("events", [{"id": "e", "k": "a", "x": 2, "t": "2025-03-01"}])
    assert store.push("events", [{"id": "e", "k": "a", "x": 1, "t": "2025-03-01"}]).duplicates == 1


def test_a_twin_may_arrive_at_another_time_but_its_vector_must_be_the_same(applied):
    source = "entity key { k: string } source events { id: int @id  k: string  e: vector(2)  t: timestamp @time"
    store = applied(definitions("c = count()", source + "  seen: timestamp @arrived }"))
    first = {"id": 1, "k": "a", "e": [0.1, 0.2], "t": at(1), "seen": at(2)}
    store.push("events", [first])
    assert store.push("events", [first | {"seen": at(9)}]).duplicates == 1
    with pytest.raises(InputError, match="column `e`"):
        store.push("events", [first | {"e": [0.1, 0.3]}])


@pytest.mark.parametrize("blank", ["", '""', " "])
def test_a_blank_is_never_an_id(blank, applied, folder):
    store = applied(definitions(FEATURES))
    rows = [f"{blank},a,1,,2025-03-01", f"{blank},b,2,,2025-03-01"]
    assert store.ingest("events", csv(folder, "in.csv", rows, "id,k,x,n,t")).events == 2
    assert store.push("events", [event("a", 1, 4, id=blank.strip('"'))] * 2).events == 2
    assert values(store.get_online_features("s", {"k": ["a", "b"]})) == [(3, 9.0), (1, 2.0)]


OVERLAPS = {
    "grown": (range(100), range(110)),
    "a small file has grown a lot": (range(2), range(500)),
    "newest first": (range(99, -1, -1), range(109, -1, -1)),
    "late rows in between": (range(0, 300, 10), range(300)),
    "a rolling export": (range(100), range(80, 300)),
    "the row at the boundary": (range(100), range(99, 300)),
    "a part of it": (range(100), range(40, 43)),
    "a few rows throughout": (range(0, 400, 2), [*range(1, 400, 2), *range(0, 400, 20)]),
}


@pytest.mark.parametrize("case", OVERLAPS)
def test_a_file_that_repeats_rows_with_no_id_is_refused(case, applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    first, second = (csv(folder, f"{name}.csv", export(rows)) for name, rows in zip("ab", OVERLAPS[case], strict=True))
    refusal = r"b\.csv, line \d+: this row equals an earlier event.*\n.*--allow-repeats"
    with pytest.raises(InputError, match=refusal):
        store.ingest("events", [first, second])
    count = store.ingest("events", first).events
    with pytest.raises(InputError, match=refusal):
        store.ingest("events", second)
    assert len(logged(folder)) == count


def test_repeats_count_again_for_those_who_mean_it(applied, folder):
    applied(definitions(FEATURES, NO_ID)).ingest("events", csv(folder, "a.csv", export(range(100))))
    csv(folder, "a.csv", export(range(110)))
    assert "and so do 99 more rows" in run(folder, "ingest", "events", "a.csv", code=1).stderr
    run(folder, "ingest", "events", "a.csv", "--allow-repeats")
    assert len(logged(folder)) == 210


def test_repeats_are_seen_in_another_format_under_a_new_column_and_beside_ids(applied, folder):
    store = applied(definitions(FEATURES))
    store.push("events", [event("a", n, n) for n in range(3)])
    store = applied(definitions(FEATURES).replace("n: int", "n: int  more: int"))
    rows = [event("a", n, n, id=f"e{n}" if n > 2 else None, more=n) for n in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "in.parquet")
    with pytest.raises(InputError, match="row 1: this row equals an earlier event, and so do 2 more rows"):
        store.ingest("events", folder / "in.parquet")


def test_rows_that_are_equal_by_chance_or_within_one_data_set_all_count(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    pick = random.Random(0)
    files = [[f"u{pick.randrange(500)},1,2025-03-0{pick.randint(1, 9)}" for _ in range(400)] for _ in range(2)]
    assert len(set(files[0]) & set(files[1])) > 20
    for index, rows in enumerate(files):
        assert store.ingest("events", csv(folder, f"{index}.csv", rows)).events == 400
    (folder / "parts").mkdir()
    csv(folder, "parts/0.csv", export([1, 2]))
    csv(folder, "parts/1.csv", export([2, 3]))
    assert store.ingest("events", folder / "parts").events == 4
    csv(folder, "parts/2.csv", export([4]))
    again = store.ingest("events", folder / "parts")
    assert (again.events, len(again.already_ingested)) == (1, 2)


def test_a_file_under_other_flags_is_skipped_only_if_it_gives_the_same_events(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    path = csv(folder, "a.csv", ["a,1,2025-03-01 10:00"])
    store.ingest("events", path)
    assert store.ingest("events", path, nulls="N/A").already_ingested == [str(path)]
    with pytest.raises(InputError, match="a.csv, line 2: the file was ingested with other flags"):
        store.ingest("events", path, timezone="Europe/Berlin")


def test_a_push_with_a_token_counts_once(applied, folder):
    store = applied(definitions(FEATURES))
    events = [event("a", 1, 1), event("a", 1, 1)]
    assert store.push("events", events, token="it's 1").events == 2
    assert store.push("events", events, token="it's 2").events == 2
    store.push("events", [event("b", 2, 1)])
    store.compact(grace="0s")
    store = applied(definitions(FEATURES).replace("n: int", "n: int  more: int"))
    again = store.push("events", events, token="it's 1")
    assert (again.events, again.duplicates) == (0, 2)
    with pytest.raises(InputError, match="token was used before, for other events"):
        store.push("events", [event("a", 10**8, 1)], token="it's 1")
    with pytest.raises(InputError, match="token is 7"):
        store.push("events", events, token=7)
    assert values(store.get_online_features("s", {"k": "a"})) == [(4, 4.0)]


def test_a_retry_may_hold_its_events_in_another_kind_of_frame(applied):
    store = applied(definitions(FEATURES))
    table = pa.Table.from_pylist([event(f"u{n}", n, n) for n in range(9)]).slice(0, 3)
    assert [store.push("events", given, token="one").events for given in (table, table.to_pylist())] == [3, 0]


def coarse(seed, rows, users=500, days=9):
    pick = random.Random(seed)
    return [f"u{pick.randrange(users)},1,2025-03-0{pick.randint(1, days)}" for _ in range(rows)]


def test_where_times_are_coarse_a_grown_file_is_told_from_another(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    for name, rows in {"large": coarse(1, 20_000, 50_000), "other": coarse(2, 1_000, 50_000)}.items():
        assert store.ingest("events", csv(folder, f"{name}.csv", rows)).events == len(rows)
    store.ingest("events", csv(folder, "day.csv", coarse(3, 30, 50_000)))
    with pytest.raises(InputError, match="--allow-repeats"):
        store.ingest("events", csv(folder, "day.csv", coarse(3, 1_000, 50_000)))


@pytest.mark.parametrize("rows", [4, 100])
def test_a_data_set_that_pandas_has_written_twice_is_refused(rows, applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    table = pa.Table.from_pylist([event("a", n, n, country=["de", "fr"][n % 2]) for n in range(rows)])
    for written in (table[:-2], table):
        written.to_pandas().to_parquet(folder / "set", partition_cols=["country"])
    with pytest.raises(InputError, match="--allow-repeats"):
        store.ingest("events", folder / "set")


def test_a_data_sets_own_equal_rows_all_count_wherever_they_lie(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    rows = export([*range(2_000), *range(0, 2_000, 10)])
    random.Random(0).shuffle(rows)
    (folder / "set").mkdir()
    for part in range(8):
        csv(folder, f"set/{part}.csv", rows[part::8])
    assert store.ingest("events", folder / "set").events == 2_200


def test_equal_parts_of_two_partitions_are_not_taken_for_one_file(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    for shop in range(3):
        (folder / f"set/shop={shop}").mkdir(parents=True)
        csv(folder, f"set/shop={shop}/0.csv", export([1]))
    with pytest.raises(InputError, match="--allow-repeats"):
        store.ingest("events", folder / "set")
    assert store.ingest("events", folder / "set", allow_repeats=True).events == 3


@pytest.mark.filterwarnings("ignore:.*so it is null")
def test_an_event_that_is_older_than_a_column_is_still_its_own_twin(applied, folder):
    store = applied(definitions(FEATURES))
    old = csv(folder, "old.csv", ["e0,a,0,2025-03-01", "e1,a,1,2025-03-01"], "id,k,x,t")
    new = csv(folder, "new.csv", ["e1,a,1,10,2025-03-01", "e2,a,2,20,2025-03-01"], "id,k,x,n,t")
    assert store.ingest("events", [old, new]).duplicates == 1
    assert [row["n"] for row in logged(folder)] == [None, 10, 20]

    store = applied(definitions(FEATURES).replace("n: int", "n: int  more: int"))
    rows = ["e0,a,0,5,1,2025-03-01", "e2,a,2,20,1,2025-03-01", "e3,a,3,30,,2025-03-01"]
    result = store.ingest("events", csv(folder, "all.csv", rows, "id,k,x,n,more,t"))
    assert (result.events, result.duplicates) == (1, 2)
    with pytest.raises(InputError, match="column `more`: 1 differs from null"):
        store.ingest("events", csv(folder, "all.csv", ["e3,a,3,30,1,2025-03-01"], "id,k,x,n,more,t"))


@pytest.mark.filterwarnings("ignore:.*so it is null")
def test_an_export_of_old_rows_with_a_column_that_they_lacked_is_a_repeat(applied, folder):
    store = applied(definitions(FEATURES, NO_ID))
    old = csv(folder, "old.csv", [f"a,{START + timedelta(hours=n)}" for n in range(20)], "k,t")
    store.ingest("events", [old, csv(folder, "new.csv", export(range(20, 30)))])
    with pytest.raises(InputError, match="--allow-repeats"):
        store.ingest("events", csv(folder, "all.csv", [f"a,1,{START + timedelta(hours=n)}" for n in range(20)]))
