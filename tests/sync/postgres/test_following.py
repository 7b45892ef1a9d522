"""The real `sync --follow`, beside a database that is being written."""

import random
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from featurectl import StoreError
from harness.postgres import execute
from harness.server import command
from harness.services import repeating, wait_until
from tests.conftest import run, values
from tests.sync.postgres.conftest import COLUMNS, LONG, MARKS, VIEW

pytestmark = [*MARKS, pytest.mark.slow]
CUSTOMERS = list(range(6))
GROUPED = """
    SELECT count(id), coalesce(sum(amount), 0)::float, max(amount)::float
    FROM generate_series(0, 5) c LEFT JOIN orders ON customer = c AND placed > now() - interval '30 days'
    GROUP BY c ORDER BY c
"""
# It counts the versions that the changes should make.
COUNTER = """
    CREATE TABLE made (versions int); INSERT INTO made VALUES (0);
    CREATE FUNCTION count_versions() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE made SET versions = versions + CASE WHEN OLD.id <> NEW.id THEN 2 ELSE 1 END; RETURN NULL;
    END $$;
    CREATE TRIGGER counter AFTER INSERT OR UPDATE OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION count_versions()
"""


@contextmanager
def following(shop):
    with (
        (shop.folder / "follow.log").open("a") as output,
        subprocess.Popen(command(shop.folder, "sync", "--follow"), stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
    assert "Traceback" not in (shop.folder / "follow.log").read_text()


def online(shop):
    return values(shop.store.get_online_features("s", {"customer": CUSTOMERS}))


def await_agreement(shop):
    def agrees():
        try:
            return online(shop) == shop.sql(GROUPED)
        except StoreError:  # The view has not been built yet.
            return False

    wait_until(agrees, "the online values to equal the table's")


def random_change(chance):
    key = chance.randrange(40)
    customer = chance.choice(CUSTOMERS)
    amount = chance.randrange(400) / 4
    placed = f"now() - interval '{chance.choice([1, 5, 200, 1000])} hours'"
    insert = f"INSERT INTO orders VALUES ({key}, {customer}, {amount}, {LONG.format(key)}, {placed})"
    other = chance.randrange(40)
    return chance.choice(
        [
            *[f"{insert} ON CONFLICT (id) DO UPDATE SET amount = {amount}"] * 3,
            f"UPDATE orders SET customer = {customer} WHERE id = {key}",
            f"UPDATE orders SET placed = {placed} WHERE id = {key}",
            f"UPDATE orders SET amount = amount + 1 WHERE customer = {customer}",
            f"UPDATE orders SET id = {other} WHERE id = {key} AND {other} NOT IN (SELECT id FROM orders)",
            f"DELETE FROM orders WHERE id = {key}",
        ]
    )


def test_random_changes_and_kills(shop):
    chance = random.Random(1)
    pauses = random.Random(2)
    shop.start(COUNTER, f"{COLUMNS}  note: string", more=VIEW)
    trained = []

    def write():
        changes = "; ".join(random_change(chance) for _ in range(chance.randint(1, 4)))
        execute(shop.url, f"BEGIN; {changes}; {chance.choice(['COMMIT'] * 5 + ['ROLLBACK'])}")

    def training_rows(time):
        spine = pa.table({"customer": CUSTOMERS, "time": [time] * len(CUSTOMERS)})
        return values(shop.store.get_historical_features("s", spine, time="time"))

    for _ in range(4):
        with following(shop), repeating(write, pause=0.03):
            events = shop.store.status().sources[0].events
            wait_until(lambda events=events: shop.store.status().sources[0].events > events, "a commit")
            time.sleep(pauses.random())
        trained.append((datetime.now(UTC), shop.sql(GROUPED)))
    with following(shop):
        await_agreement(shop)
        run(shop.folder, "sync")
    assert [training_rows(time) for time, _ in trained] == [grouped for _, grouped in trained]
    assert [(len(shop.versions("id")),)] == shop.sql("TABLE made")
    assert shop.rows("note") == dict(shop.sql("SELECT id, note FROM orders"))


def test_a_follower_through_what_may_happen_to_it(shop):
    def confirmed():
        return shop.sql(
            "SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots WHERE database = current_database()"
        )

    shop.sql(f"ALTER DATABASE {shop.connection.info.dbname} SET wal_sender_timeout = '5s'")
    shop.start("INSERT INTO orders (id, amount) VALUES (1, 1), (2, 2)", more=VIEW)
    with following(shop) as process:
        for statements in (
            "UPDATE orders SET amount = amount + 1",
            "ALTER TABLE orders ALTER amount TYPE float USING amount * 2",
            "TRUNCATE orders; INSERT INTO orders (id, amount) VALUES (3, 3)",
            """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE application_name = 'featurectl' AND datname = current_database(); UPDATE orders SET amount = 4""",
        ):
            shop.sql(statements)
            await_agreement(shop)

        shop.sql("ALTER TABLE orders ALTER amount TYPE int USING 5")
        shop.sync()
        assert online(shop) == shop.sql(GROUPED)

        assert "stop `featurectl sync --follow`" in run(shop.folder, "sync", "--from-start", code=1).stderr

        shop.sql("CREATE TABLE other AS SELECT generate_series(1, 1000)")
        written = shop.sql("SELECT pg_current_wal_lsn() - '0/0'")
        wait_until(lambda: confirmed() >= written, "the slot to pass another table's changes")

        shop.apply("entity buyer { customer: int }")
        wait_until(lambda: shop.slots() == shop.publications() == [], "the slot to go")
        process.terminate()
        process.wait(60)
    assert shop.slots() == shop.publications() == []
