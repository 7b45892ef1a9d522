"""A table that cannot be followed is refused before anything is made, with a remedy that works."""

from contextlib import ExitStack

import pytest

from featurectl import FeaturectlError
from harness.postgres import execute, postgres
from harness.services import PASSWORD, free_port
from tests.conftest import run
from tests.sync.postgres.conftest import COLUMNS, MARKS, ORDERS, Shop

pytestmark = MARKS
NO_KEY = "ALTER TABLE orders DROP CONSTRAINT orders_pkey"


def refusal(shop, words):
    published = shop.publications()
    with pytest.raises(FeaturectlError, match=words) as raised:
        shop.sync()
    assert shop.slots() == []
    assert shop.publications() == published
    return raised.value.hint


@pytest.mark.parametrize(
    ("alteration", "words"),
    [
        (NO_KEY, "no primary key"),
        (f"{NO_KEY}, REPLICA IDENTITY NOTHING", "no primary key"),
        ("ALTER TABLE orders REPLICA IDENTITY NOTHING", "no replica identity"),
        (f"{NO_KEY}, ADD PRIMARY KEY (id) DEFERRABLE", "no replica identity"),
        (f"{NO_KEY}, ADD PRIMARY KEY (customer), ADD UNIQUE (id)", r"identity is \(customer\)"),
        ("ALTER TABLE orders SET UNLOGGED", "unlogged"),
    ],
)
def test_the_remedy_is_sql(shop, alteration, words):
    shop.sql(f"{ORDERS}; {alteration}; INSERT INTO orders (id, amount) VALUES (1, 1)")
    shop.declare()
    shop.obey(refusal(shop, words))
    shop.sync()
    shop.sql("UPDATE orders SET id = 2")
    shop.sync()
    assert shop.rows() == {2: 1}


@pytest.mark.parametrize(
    ("alteration", "words", "hint"),
    [
        ("ALTER TABLE orders RENAME TO order_s", "no table", "public.order_s"),
        ("ALTER TABLE orders RENAME TO t; CREATE VIEW orders AS TABLE t", "is a view", "from sql"),
        ("CREATE TABLE child () INHERITS (orders)", "inherits", "from sql"),
        (f"{NO_KEY}, ADD PRIMARY KEY (id, customer)", r"is \(id, customer\)", "mark just those"),
        ("ALTER TABLE orders DROP amount, ADD amount int GENERATED ALWAYS AS (id) STORED", "generated", "amount = "),
        ("INSERT INTO orders (id, placed) VALUES (1, 'infinity')", "`placed`", ""),
    ],
)
def test_the_remedy_is_in_words(shop, alteration, words, hint):
    shop.sql(f"{ORDERS}; {alteration}")
    shop.declare()
    assert hint in refusal(shop, words)


def test_a_snapshot_that_fails_part_of_the_way_leaves_nothing(shop):
    shop.sql(f"{ORDERS}; INSERT INTO orders (id, placed) VALUES (0, NULL)")
    shop.sql("INSERT INTO orders (id) SELECT generate_series(1, 120000)")
    shop.declare()
    assert "`id` '0'" in run(shop.folder, "sync", code=1).stderr
    assert shop.slots() == shop.publications() == []


def test_a_role_is_told_each_right_that_it_lacks(shop):
    _, url = shop.role()
    shop.sql(f"""
        CREATE SCHEMA shop; SET search_path = shop; {ORDERS}; INSERT INTO orders (id, amount) VALUES (1, 1), (2, 2);
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY; CREATE POLICY some_rows ON orders USING (id = 1);
        CREATE PUBLICATION filtered FOR TABLE orders WHERE (id = 1); CREATE PUBLICATION narrow FOR TABLE orders (id);
        CREATE PUBLICATION inserts FOR TABLE orders WITH (publish = 'insert')
    """)
    shop.declare(COLUMNS, "shop.orders", url=url)
    for words in ("right of replication", "may not read", "row security", "may not make one"):
        shop.obey(refusal(shop, words))
    shop.sync()
    shop.sql("UPDATE orders SET amount = 3 WHERE id = 2")
    shop.sync()
    assert shop.rows() == {1: 1, 2: 3}
    shop.apply("entity buyer { customer: int }", url)
    assert shop.slots() == []
    assert "orders_changes" in shop.publications()


def test_a_server_without_logical_replication(folder):
    with postgres(wal_level="replica") as (url, _), ExitStack() as cleanup:
        shop = Shop(url, folder, cleanup)
        shop.sql(ORDERS)
        shop.declare()
        shop.obey(refusal(shop, "wal_level=replica"))
        assert execute(url, "SELECT setting FROM pg_file_settings ORDER BY seqno DESC LIMIT 1") == [("logical",)]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://owner:{password}@127.0.0.1:{closed}/db",
        "postgresql://owner:not-{password}@127.0.0.1:{port}/postgres",
        "postgresql://owner:{password}%zz@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} password=a {password}",
    ],
)
def test_a_bad_address_is_not_shown(shop, address):
    shop.declare(url=address.format(password=PASSWORD, closed=free_port(), port=shop.connection.info.port))
    result = run(shop.folder, "sync", code=1)
    assert "`connections`" in result.stderr
    assert PASSWORD not in result.stdout + result.stderr
