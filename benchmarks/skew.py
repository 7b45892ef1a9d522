"""What the feature log costs a server, and what checking it costs, with the data of `online.py`."""

import os
import time
from unittest import mock

import numpy as np
import pyarrow as pa
import uvloop

from benchmarks.measure import alternating, verdict
from benchmarks.online import ENTITIES, EVENTS_PER_ENTITY, MINUTE, our_store
from benchmarks.serve import waits_at
from featurectl import AsyncClient, FeatureStore
from tests.services import redis_server
from tests.serving.conftest import serving

RATES, ROUNDS, SECONDS, LOGGED = {1: 500, 100: 200}, 8, 6, 1_000_000


def logging_all():
    return mock.patch.dict(os.environ, FEATURECTL_LOG_SAMPLE_RATE="1")


async def overhead(plain, logging):
    """A round spans two commits of the log, and the writer has finished before the other server's turn.

    The figures are the median round's, because one stall of a shared machine would decide a P99 of all.
    """
    print("\nOpen loop over gRPC, without the log and with every request in it: p50 / p99 in ms")
    async with AsyncClient(plain.grpc) as without, AsyncClient(logging.grpc) as with_:
        sent = 0
        for size, rate in RATES.items():
            waits = {without: [], with_: []}
            for _ in range(ROUNDS + 1):
                for client, found in waits.items():
                    found.append(
                        await waits_at(
                            lambda keys, c=client: c.get_online_features("s", {"user_id": keys}), rate, size, SECONDS
                        )
                    )
                sent += size * rate * SECONDS
                while logging.metric("featurectl_log_written_rows_total") < sent:
                    assert not logging.metric("featurectl_log_dropped_rows_total")
                    time.sleep(0.2)
                time.sleep(1)
            before, after = (
                np.median(np.percentile(found[1:], [50, 99], axis=1), axis=1) * 1e3 for found in waits.values()
            )
            added = 100 * (after[1] / before[1] - 1)
            print(
                f"  {size:3} entities, {rate}/s: {before[0]:.2f} / {before[1]:.2f}, "
                f"then {after[0]:.2f} / {after[1]:.2f}"
                f"   {added:+.0f}% ({verdict(added, 10, at_most=True)})"
            )


def checking(folder, pick):
    since = str(np.datetime64(time.time_ns() // 1_000, "us"))
    with logging_all(), mock.patch.dict(os.environ, FEATURECTL_LOG_BUFFER="1GB"), FeatureStore(folder) as store:
        for _ in range(LOGGED // 1_000):
            store.get_online_features("s", {"user_id": pick.integers(0, ENTITIES, 1_000)})
    spine = store.feature_log("s", since).select(["user_id", "__time"])
    print(f"\n{spine.num_rows:,} logged rows of 20 features")

    def compare(what, target):
        report = store.skew("s", since)
        taken = alternating(
            3, join=lambda: store.get_historical_features("s", spine, "__time"), skew=lambda: store.skew("s", since)
        )
        ratio, judged = taken["skew"] / taken["join"], f" ({verdict(taken['skew'] / taken['join'], 2, True)})" * target
        print(f"  {what}: join {taken['join']:.2f} s, skew {taken['skew']:.2f} s, {ratio:.2f}x{judged} {report.causes}")

    compare("healthy", True)
    late = pa.array([time.time_ns() // 1_000 - 30 * MINUTE] * (ENTITIES // 100), pa.timestamp("us", "UTC"))
    store.push("events", pa.table({"user_id": range(len(late)), "amount": [1.0] * len(late), "time": late}))
    compare("late events for 1% of the keys", False)


def against_the_join(folder):
    pick, folder, events = np.random.default_rng(0), folder / "project", ENTITIES * EVENTS_PER_ENTITY
    with redis_server() as url:
        ages = pick.integers(MINUTE, 30 * 1_440 * MINUTE, events)
        our_store(folder, url, pick.integers(0, ENTITIES, events), ages).materialize()
        checking(folder, pick)
        with serving(folder) as plain, logging_all(), serving(folder) as logging:
            uvloop.run(overhead(plain, logging))
