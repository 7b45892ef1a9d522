import shutil
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurectl.sync.files import listing, origin
from harness.services import succeeds, wait_until
from tests.support.shared_storage import s3_server
from tests.sync.projects import VERSIONS, minute
from tests.sync.test_delta import FEED, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lines(*amounts):
    return "".join(f"a,{minute(amount)},{amount}\n" for amount in amounts)


def csv(*amounts):
    return "who,at,amount\n" + lines(*amounts)


@pytest.fixture
def put(orders, monkeypatch):
    """Writes a file into the project's folder `in`, or adds to one."""
    monkeypatch.setattr(origin, "_SETTLING_SECONDS", 0)

    def put(name, text, mode="w"):
        path = orders.folder / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)
        return path

    return put


def test_each_sync_is_a_load_of_the_new_files(orders, put, monkeypatch):
    orders.declare("files", "in")
    assert "is not a folder" in orders.refusal()
    for name in ("_SUCCESS", ".a.csv", "b.csv.tmp", "_temporary/0/c.csv"):
        put(name, csv(64))
    assert (orders.sync(), "no file matches" in orders.report.warnings[0]) == (0, True)
    put("a.csv", csv(1))
    put("empty.csv", "")
    put("who=b/day=1/b.jsonl", f'{{"at": "{minute(2)}", "amount": 2}}')
    assert (orders.lag().behind, orders.sync(), orders.online(), orders.online("b")) == (2, 2, (1, 1), (1, 2))
    put("empty.csv", csv(4))
    assert orders.sync() == 1
    assert [list(load.files) for load in orders.store.loads("orders")] == [
        ["in/a.csv", "in/who=b/day=1/b.jsonl"],
        ["in/empty.csv"],
    ]
    monkeypatch.delattr(listing.Folder, "copy")
    assert (orders.sync(), orders.lag().behind) == (0, 0)


@pytest.mark.parametrize(
    ("pattern", "spent"), [("in/*.csv", 1), ("in/**/*.csv", 13), ("in/d?", 12), ("./in/b[1].txt", 2), ("in/", 15)]
)
def test_a_pattern_picks_files_and_folders(orders, put, pattern, spent):
    for name, amount in {"a.csv": 1, "b[1].txt": 2, "d1/c.csv": 4, "d1/e/f.csv": 8}.items():
        put(name, csv(amount))
    orders.declare("files", pattern)
    orders.sync()
    assert orders.online()[1] == spent


def test_a_file_that_grows_or_moves_gives_each_row_once(orders, put):
    log = put("log.csv", csv(1, 1))
    orders.declare("files", "in")
    orders.sync()
    put("log.csv", "a,2024-03", "a")
    assert "in/log.csv, line 4" in orders.refusal()
    put("log.csv", "-01,2\nbad\n", "a")
    assert (orders.sync(skip_bad_rows=True), orders.report.bad_rows) == (1, 1)
    put("log.csv", lines(4), "a")
    log.rename(log.with_name("log.1.csv"))
    put("log.csv", csv(8))
    assert (orders.sync(), orders.online()) == (2, (5, 16))
    log.touch()
    shutil.copy(log, log.with_name("copy.csv"))
    assert (orders.sync(), orders.sync(from_start=True), orders.online()) == (0, 0, (5, 16))


def test_a_file_may_gain_a_row_like_its_last_even_under_from_start(orders, put):
    put("log.csv", csv(1))
    orders.declare("files", "in")
    orders.sync()
    for count, from_start in ((2, False), (3, True)):
        put("log.csv", lines(1), "a")
        assert (orders.sync(from_start=from_start), orders.online()) == (1, (count, count))


@pytest.mark.parametrize(("first", "then"), [(csv(1, 2), csv(1, 32)), (csv(1, 32)[:-2], csv(1, 32))])
def test_a_rewritten_file_is_refused_until_its_load_is_reverted(orders, put, first, then):
    put("a.csv", first)
    put("b.csv", csv(4))
    orders.declare("files", "in")
    orders.sync()
    put("a.csv", then)
    assert "`featurectl revert orders 1`, and then `featurectl sync orders --from-start`" in orders.refusal()
    assert "has been rewritten" in orders.refusal(from_start=True)
    orders.store.revert("orders", 1)
    assert (orders.sync(from_start=True), orders.online()) == (3, (3, 37))


def test_a_reverted_load_stays_out(orders, put):
    file = put("a.csv", csv(1))
    orders.declare("files", "in")
    orders.sync()
    orders.store.revert("orders", 1)
    assert orders.sync() == 0
    file.rename(file.with_name("b.csv"))
    assert orders.sync() == 0
    put("c.csv", csv(1))
    assert (orders.sync(), orders.online()[0], "left out" in orders.report.warnings[0]) == (0, 0, True)
    orders.declare("files", "in/*.csv")
    assert (orders.sync(), orders.sync(from_start=True)) == (0, 1)


def test_a_dump_of_versions_may_be_rewritten(orders, put):
    orders.declare("files", "in/dump.csv", VERSIONS)
    for number in (1, 2):
        put("dump.csv", f"id,who,amount,at,updated\n1,a,{number},{minute(0)},{minute(number)}\n")
        assert (orders.sync(), orders.online()) == (1, (1, number))


def test_a_file_that_changes_while_it_is_copied_waits(orders, put, monkeypatch):
    put("a.csv", csv(1))
    orders.declare("files", "in")
    with monkeypatch.context() as patch:
        patch.setattr(origin.time, "sleep", lambda _: put("a.csv", lines(2), "a"))
        assert (orders.sync(), "still being written" in orders.report.warnings[0]) == (0, True)
    assert orders.sync() == 2


def test_how_files_are_spelled_is_an_option(orders, put):
    put("a.csv", "who;at;amount\na;01/03/2024 01:00;1,5\na;01/03/2024 02:00;-\n")
    orders.declare("files", "in")
    assert "under [sync_options.orders]" in orders.refusal()
    orders.configure('[sync_options.orders]\ndate_order = "dmy"\ntimezone = "Europe/Berlin"\nnull = ["-"]')
    assert (orders.sync(), orders.past(minute(1))) == (2, (1, 1.5))


def test_slips_in_the_folder_and_the_options_are_named(orders, put):
    readme = put("README.md", "About\n")
    orders.declare("files", "in", settings='sync_options.order.timezone = "Europe/Berlin"')
    assert "narrow the source's pattern" in orders.refusal()
    readme.unlink()
    orders.sync()
    assert "[sync_options.order] names no applied source" in orders.report.warnings[0]


def test_the_files_of_a_table_are_refused(orders, put):
    write(orders.folder / "in" / "table", {1: 1})
    orders.declare("files", "in/**/*.parquet")
    assert "in/table holds the files of a Delta table" in orders.refusal()


@pytest.mark.slow
def test_files_and_delta_tables_may_be_in_a_bucket(orders):
    with s3_server() as s3:
        s3.wait()
        settings = "[warehouse_options]\n" + "".join(f'"{name}" = "{value}"\n' for name, value in s3.options.items())
        orders.declare("files", "s3://lake/in/*/*.parquet", settings=settings)
        for amount in (1, 2):
            rows = pa.table({"at": [minute(amount)], "amount": [amount]})
            upload = partial(pq.write_table, rows, f"lake/in/who=a/{amount}.parquet", filesystem=s3.files)
            # The server's first upload of any size can take longer than the client waits.
            wait_until(partial(succeeds, upload, OSError), "the upload", 60)
            assert (orders.sync(), orders.sync()) == (1, 0)
        assert orders.online() == (2, 3)
        assert list(orders.store.loads("orders")[0].files) == ["s3://lake/in/who=a/1.parquet"]

        endpoint, key, secret = s3.options.values()
        access = {"endpoint": endpoint, "access_key_id": key, "secret_access_key": secret}
        access |= {"allow_http": "true", "region": "us-east-1"}
        orders.declare("delta", "s3://lake/table", settings=settings)
        for amount in (4, 8):
            write("s3://lake/table", {1: amount}, storage_options=access, configuration=FEED)
            assert orders.sync() == 1
        assert orders.online() == (4, 15)
