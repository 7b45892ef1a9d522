"""`revert` while streaming, under lookups and scoring."""

import time

import pyarrow as pa
import pytest

from featurectl import FeatureStore
from harness.services import repeating, wait_until
from tests.conftest import at, definitions
from tests.streaming.conftest import ROLES, STREAMED, eventually, message, served, shares_services

pytestmark = shares_services
GOOD = 1_000
BAD = 1_000_000


def test_a_revert_fails_no_request_and_shows_no_empty_view(streaming):
    import torch

    live = streaming(*ROLES)
    store = live.store
    now = time.time()
    live.apply(STREAMED)
    for name, x in (("good", GOOD), ("bad", BAD)):
        (live.folder / f"{name}.csv").write_text(f"id,k,x,n,t\n{name},a,{x},,{at(now - 60)}\n")
    store.ingest("events", live.folder / "good.csv")
    bad = store.ingest("events", live.folder / "bad.csv").load
    live.apply(definitions("total = sum(x) over 1d  most = max(x) over 1d", STREAMED))
    module = torch.nn.Linear(2, 1)
    module.load_state_dict({"weight": torch.tensor([[1.0, 0.0]]), "bias": torch.tensor([0.0])})
    training = store.get_historical_features("s", pa.table({"k": ["a"], "t": [at(now)]}), "t", as_known=False)
    store.register_model("total", module.eval(), "s", training)

    sent = []
    seen = []

    def send():
        live.send(message("a", time.time() - 1, 2**-4), partition=len(sent) % 3)
        sent.append(2**-4)

    def look():
        [(total, most)] = served(client, ["a"])
        [score] = client.score("total", {"k": ["a"]})["score"].to_pylist()
        seen.append((total, most, score))

    with FeatureStore(live.folder) as client, repeating(look), repeating(send):
        wait_until(lambda: seen and seen[-1][0] > GOOD + BAD, "a streamed event")
        with pytest.warns(UserWarning, match="from Kafka may have been dropped as duplicates"):
            assert store.revert("events", bad).events == 1
        assert served(store, ["a"])[0][1] == GOOD
        wait_until(lambda: seen[-1][2] < BAD, "a score of the new rows")
    assert [most for _, most, _ in seen] == sorted((BAD if total > BAD else GOOD for total, _, _ in seen), reverse=True)
    assert min(min(total, score) for total, _, score in seen) > GOOD - 1

    # The gate has forgotten the reverted event, and so takes its id again.
    live.send(message("a", now - 60, 1, id="bad") | {"t": at(now - 60).isoformat()})
    eventually(lambda: served(store, ["a"]), [(GOOD + 1 + sum(sent), GOOD)])
    assert live.problems() == ""

    live.write("entity key { k: string }")
    store.apply(force=True)
    store.delete_log("events")
    eventually(lambda: [topic for topic in live.kafka.topics() if topic.startswith(live.stream.names.prefix)], [])
