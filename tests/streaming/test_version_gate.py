"""Versions on their way through the Kafka gate and the archiver."""

import pytest

from featurectl.streaming import catchup
from tests.conftest import at
from tests.eventlog.test_versions import SOURCE, logged, version
from tests.streaming.conftest import shares_services

pytestmark = [shares_services, pytest.mark.slow]


def test_versions_that_changed_at_once_keep_their_order_whatever_their_times(live):
    live.apply(SOURCE.replace("source events", 'source events from kafka "events"'))
    sent = [{"r": "a", "x": x, "t": at(x).isoformat(), "c": at(50).isoformat()} for x in range(20)]
    live.send(*sent, sent[0] | {"r": None}, {"r": "a", "c": at(50).isoformat(), "gone": True})
    with live.working("gate"):
        live.await_gate()
        live.store.push("events", [version("a", 50, x=7.0), {"r": "a", "c": at(50), "gone": True}])
        catchup.flush(live.stream, live.source)
    assert logged(live.store) == [("a", 50, x) for x in (*range(20), "gone", 7, "gone")]
    assert [reject.field for reject in live.store.rejects("events")] == ["r"]
