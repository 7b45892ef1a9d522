"""Damaged rows of a streaming view are made again, with the events that are still only in Kafka."""

from tests.conftest import definitions
from tests.operations.test_repairs import Rows, counted
from tests.streaming.conftest import STREAMED, eventually, message, served, shares_services

pytestmark = shares_services


def test_the_writer_and_lookups_repair_rows_and_lose_no_tile(streaming):
    live = streaming("gate", "writer")  # With no archiver, only a repair gets the events into the log.
    live.apply(definitions("total = sum(x)", STREAMED))
    live.send(message("a", 1, 1), message("b", 1, 10))
    eventually(lambda: served(live.store, ["a", "b"]), [(1,), (10,)])
    rows = Rows(live.store)
    before = counted("damaged")

    rows.damage("a")
    live.send(message("a", 2, 2), message("b", 2, 20))
    eventually(lambda: counted("damaged") - before, 1)
    eventually(lambda: served(live.store, ["a", "b"]), [(3,), (30,)])

    live.send(message("b", 3, 40))
    eventually(lambda: served(live.store, ["b"]), [(70,)])
    rows.damage("b")
    assert (served(live.store, ["b"]), counted("damaged") - before) == ([(70,)], 2)
    live.send(message("a", 4, 4), message("b", 4, 80))
    eventually(lambda: served(live.store, ["a", "b"]), [(7,), (150,)])
