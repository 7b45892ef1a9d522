"""A slot does not fill a disk unnoticed, is never shared, and goes when its source does."""

import shutil
from contextlib import ExitStack

import pytest

from featurectl import FeaturectlError
from featurectl.sync.postgres import lag
from harness.postgres import postgres
from harness.services import free_port, wait_until
from tests.sync.postgres.conftest import MARKS, Shop

pytestmark = MARKS
NO_SOURCE = "entity buyer { customer: int }"
ONE_ROW = "INSERT INTO orders (id, amount) VALUES (1, 1)"


def test_the_first_sync_says_what_a_slot_means_and_status_says_when_it_matters(shop, monkeypatch):
    notice = shop.start()
    [name] = shop.slots()
    assert name in notice
    assert "max_slot_wal_keep_size" in notice
    assert shop.store.status().problems == []
    monkeypatch.setattr(lag, "_MOST_UNREAD_BYTES", 500_000)
    shop.sql("CREATE TABLE other AS SELECT generate_series(1, 20000)")
    [problem] = shop.store.status().problems
    assert name in problem
    assert "nobody is following it" in problem
    assert not shop.sync()
    assert shop.store.status().problems == []


def test_a_sync_frees_the_wal_that_it_has_read(shop):
    shop.start()
    for _ in range(3):
        shop.sql("INSERT INTO orders (id) SELECT count(*) FROM orders; SELECT pg_switch_wal(); CHECKPOINT")
    shop.sql("CHECKPOINT")
    shop.sync()
    assert shop.store.status().sources[0].sync.held_bytes < 16 << 20


def test_the_slot_of_a_project_that_was_wiped_is_pointed_out(shop):
    shop.start()
    shop.store.close()
    shutil.rmtree(shop.folder)
    shop.declare()
    shop.obey(shop.sync().splitlines()[-1])
    assert len(shop.slots()) == 1
    assert not shop.sync()


def test_the_slot_goes_with_its_source_or_its_origin(shop):
    shop.start(f"{ONE_ROW}; CREATE TABLE other (LIKE orders INCLUDING ALL)")
    shop.declare(table="public.other")
    assert shop.slots() == shop.publications() == []
    shop.sync()
    assert shop.rows() == {}
    shop.store.rollback()
    assert shop.slots() == shop.publications() == []
    shop.sync()
    shop.store.gc()
    assert len(shop.slots()) == 1
    shop.apply(NO_SOURCE)
    assert shop.slots() == shop.publications() == []
    shop.sql("UPDATE orders SET amount = 2")
    shop.declare()
    shop.sync()
    assert shop.rows() == {1: 2}


def test_a_slot_that_cannot_be_dropped_is_named_and_left_to_gc(shop):
    shop.start()
    [name] = shop.slots()
    applied = shop.apply(NO_SOURCE, url=f"postgresql://127.0.0.1:{free_port()}/db")
    assert f"pg_drop_replication_slot('{name}')" in applied.warnings[0]
    shop.store.gc()
    shop.apply(NO_SOURCE)
    [problem] = shop.store.status().problems
    assert f"pg_drop_replication_slot('{name}')" in problem
    shop.store.gc()
    assert shop.slots() == shop.publications() == shop.store.status().problems == []


def test_a_slot_is_not_said_to_be_left_if_it_was_never_made_or_is_in_use_again(shop):
    down = f"postgresql://127.0.0.1:{free_port()}/db"
    shop.declare()
    shop.apply(NO_SOURCE, url=down)
    assert shop.store.status().problems == []
    shop.start()
    shop.apply(NO_SOURCE, url=down)
    shop.declare()
    assert shop.store.status().problems == []


def test_a_copy_of_a_project_gets_a_slot_of_its_own_and_a_moved_one_leaves_none(shop, tmp_path):
    shop.start(ONE_ROW)
    original = shop.folder
    [first] = shop.slots()
    shop.store.close()
    shop.open(shutil.copytree(original, tmp_path / "copy"))
    shop.sql("UPDATE orders SET amount = 2")
    assert f"{first} belongs to the project at" in shop.sync()
    assert len(shop.slots()) == 2
    shop.apply(NO_SOURCE)
    assert shop.slots() == shop.publications() == [first]
    shop.open(original)
    assert not shop.sync()
    assert shop.rows() == {1: 2}
    shop.store.close()
    shop.open(original.rename(tmp_path / "moved"))
    assert "moved" in shop.sync()
    assert shop.slots() == shop.publications() != [first]
    assert len(shop.slots()) == 1


def test_a_server_with_one_slot_and_a_limit_on_its_wal(folder):
    with postgres(max_replication_slots=1, max_slot_wal_keep_size="32MB") as (url, _), ExitStack() as cleanup:
        shop = Shop(url, folder, cleanup)
        shop.sql("SELECT pg_create_physical_replication_slot('stale')")
        with pytest.raises(FeaturectlError, match=r"(?s)no free replication slot.*max_replication_slots = 11.*stale"):
            shop.start(ONE_ROW)
        assert shop.publications() == []
        shop.sql("SELECT pg_drop_replication_slot('stale')")
        shop.sync()
        shop.sql("UPDATE orders SET amount = 2")
        shop.sql("ALTER TABLE orders ALTER amount TYPE int USING amount + 1")
        shop.sync()
        assert shop.versions("amount") == [(1,), (2,), (3,)]

        def fill_a_segment():
            shop.sql("UPDATE orders SET amount = amount + 1; SELECT pg_switch_wal()")
            return shop.store.status().problems

        assert "gives it up at" in str(wait_until(fill_a_segment, "a problem"))
        assert shop.sql("SELECT wal_status FROM pg_replication_slots") != [("lost",)]
        while shop.sql("SELECT wal_status FROM pg_replication_slots") != [("lost",)]:
            shop.sql("UPDATE orders SET amount = amount + 1; SELECT pg_switch_wal(); CHECKPOINT")
        assert "has given up" in shop.sync()
        assert shop.rows() == dict(shop.sql("SELECT id, amount FROM orders"))
