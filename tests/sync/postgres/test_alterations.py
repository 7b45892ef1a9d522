"""What changes a table without a word in the stream is followed, or stops the sync with a remedy that works."""

import shutil

import pytest

from featurectl import FeaturectlError
from featurectl.sync.postgres.origin import PostgresOrigin
from featurectl.sync.postgres.transactions import Transaction
from harness.postgres import database, execute
from tests.sync.postgres.conftest import COLUMNS, MARKS, ORDERS

pytestmark = MARKS
TWO_ROWS = "INSERT INTO orders (id, amount) VALUES (1, 1), (2, 2)"
FOLLOWED = {
    "a column added": "ALTER TABLE orders ADD extra int DEFAULT 5",
    "another column dropped": "ALTER TABLE orders DROP note",
    "a generated column added": "ALTER TABLE orders ADD twice numeric GENERATED ALWAYS AS (amount * 2) STORED",
    "a new type": "ALTER TABLE orders ALTER amount TYPE money",
    "a rewrite": "ALTER TABLE orders ALTER amount TYPE numeric(12, 2) USING amount * 100",
    "a column made anew": "ALTER TABLE orders DROP amount; ALTER TABLE orders ADD amount int DEFAULT 7",
    "a name taken back": """
        ALTER TABLE orders RENAME amount TO a; UPDATE orders SET a = 8; ALTER TABLE orders RENAME a TO amount
    """,
    "a table made anew": f"DROP TABLE orders; {ORDERS}; INSERT INTO orders (id, amount) VALUES (2, 9), (3, 9)",
    "tables swapped": """
        CREATE TABLE new (LIKE orders INCLUDING ALL); INSERT INTO new (id, amount) VALUES (2, 9);
        ALTER TABLE orders RENAME TO old; ALTER TABLE new RENAME TO orders; UPDATE old SET amount = -1
    """,
    "a publication dropped": "DROP PUBLICATION {0}; DELETE FROM orders WHERE id = 1",
    "a publication paused": """
        ALTER PUBLICATION {0} DROP TABLE orders; DELETE FROM orders WHERE id = 1;
        ALTER PUBLICATION {0} ADD TABLE orders
    """,
    "a publication narrowed": "ALTER PUBLICATION {0} SET (publish = 'insert'); DELETE FROM orders WHERE id = 1",
    "another identity for a while": """
        ALTER TABLE orders ALTER amount SET NOT NULL; CREATE UNIQUE INDEX other ON orders (amount);
        ALTER TABLE orders REPLICA IDENTITY USING INDEX other; UPDATE orders SET id = 5 WHERE id = 1;
        ALTER TABLE orders REPLICA IDENTITY DEFAULT; DROP INDEX other
    """,
}


@pytest.mark.parametrize("alteration", FOLLOWED)
def test_it_is_followed(shop, alteration):
    shop.start(TWO_ROWS)
    [name] = shop.slots()
    shop.sql("UPDATE orders SET amount = 3 WHERE id = 2")
    shop.sql(FOLLOWED[alteration].format(name))
    shop.sql("UPDATE orders SET amount = 4 WHERE id = 2")
    shop.sync()
    in_table = "SELECT id, amount::numeric::float FROM orders"
    assert shop.rows() == dict(shop.sql(in_table))
    assert not {(1, -1), (2, -1), (2, None)} & set(shop.versions("id", "amount"))
    assert alteration == "a new type" or (2, 3) in shop.versions("id", "amount")
    shop.sql("UPDATE orders SET amount = 6")
    assert not shop.sync()
    assert shop.rows() == dict(shop.sql(in_table))
    assert shop.slots() == shop.publications() == [name]


def test_a_renamed_label_of_an_enum_is_followed(shop):
    setup = "CREATE TYPE state AS ENUM ('new'); ALTER TABLE orders ADD state state DEFAULT 'new'"
    shop.start(f"{setup}; {TWO_ROWS}", f"{COLUMNS}  state: string")
    shop.sql("ALTER TYPE state RENAME VALUE 'new' TO 'open'")
    shop.sync()
    assert shop.rows("state") == {1: "open", 2: "open"}


def test_a_newly_declared_column_gets_its_values(shop):
    shop.start(f"{TWO_ROWS}; UPDATE orders SET note = 'old'")
    shop.sql("UPDATE orders SET amount = 3 WHERE id = 2")
    shop.sql("ALTER TABLE orders ADD extra int DEFAULT 5")
    shop.declare(f"{COLUMNS}  note: string  extra: int")
    shop.sync()
    assert shop.rows("note", "extra") == {1: ("old", 5), 2: ("old", 5)}
    assert (2, 3, None) in shop.versions("id", "amount", "extra")


def test_a_renamed_or_dropped_column_stops_it_until_the_source_agrees(shop):
    shop.start(TWO_ROWS)
    shop.sql("ALTER TABLE orders RENAME amount TO amounts; UPDATE orders SET amounts = 3")
    with pytest.raises(FeaturectlError, match=r'(?s)no column `amount`.*`amount: float @path\("amounts"\)`'):
        shop.sync()
    assert "no column `amount`" in str(shop.store.status().problems)
    shop.declare(COLUMNS.replace("amount: float", 'amount: float @path("amounts")'))
    shop.sync()
    assert shop.rows() == {1: 3, 2: 3}
    shop.sql("ALTER TABLE orders DROP amounts; UPDATE orders SET customer = 7")
    with pytest.raises(FeaturectlError, match="remove it from the source"):
        shop.sync()
    shop.declare(COLUMNS.replace("amount: float", ""))
    shop.sync()
    assert shop.rows("customer") == {1: 7, 2: 7}


def test_a_dropped_slot_is_made_again(shop):
    shop.start(TWO_ROWS)
    [name] = shop.slots()
    shop.sql(f"SELECT pg_drop_replication_slot('{name}')")
    shop.sql("DELETE FROM orders WHERE id = 1")
    assert "lost its replication slot" in str(shop.store.status().problems)
    assert "slot is gone" in shop.sync()
    assert shop.versions("id", "amount") == [(1, 1), (2, 2), (1, None)]


def test_another_database_is_read_from_its_start(shop, server):
    shop.start(TWO_ROWS)
    with database(server) as other:
        execute(other, f"{ORDERS}; INSERT INTO orders (id, amount) VALUES (2, 5)")
        shop.declare(url=other)
        assert "another database" in shop.sync()
        assert shop.rows() == {2: 5}
        assert shop.slots() == []


def test_a_log_that_has_been_restored_catches_up(shop, tmp_path):
    shop.start(TWO_ROWS)
    shop.store.close()
    shutil.copytree(shop.folder, tmp_path / "backup")
    shop.open()
    shop.sql("UPDATE orders SET amount = 3")
    shop.sync()
    shop.store.close()
    shutil.rmtree(shop.folder)
    (tmp_path / "backup").rename(shop.folder)
    shop.open()
    assert "ahead of the log" in shop.sync()
    assert shop.rows() == {1: 3, 2: 3}
    assert len(shop.slots()) == 1


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_slot_that_is_behind_the_log_is_checked_against_it(shop, monkeypatch, is_restored):
    """It is behind after a kill, and on a server that has been restored, whose WAL then has other transactions."""
    shop.start(TWO_ROWS)
    shop.sql("UPDATE orders SET amount = 3 WHERE id = 1")
    with monkeypatch.context() as patch:
        patch.setattr(PostgresOrigin, "acknowledge", lambda *_: None)
        if is_restored:
            real = Transaction.add
            patch.setattr(Transaction, "mark", property(lambda self: f"{self.start} 0"))
            patch.setattr(Transaction, "add", lambda self, change: real(self, _with_amount(change, "99")))
        shop.sync()
    shop.sql("UPDATE orders SET amount = 4 WHERE id = 2")
    assert ("new snapshot" in shop.sync()) == is_restored
    assert shop.rows() == {1: 3, 2: 4}
    assert len(shop.versions("id")) == 4 + is_restored


def _with_amount(change, text):
    key, _, *rest = change.row
    return change._replace(row=[key, text, *rest])
