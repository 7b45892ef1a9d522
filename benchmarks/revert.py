"""Taking one day's load back, against building the rows again, in Redis. It also times a push of one version.

The log has 100 days, each loaded on its own, and every event's key is drawn evenly from all of the entities. So with
100 events an entity, one day touches 63% of the rows, and with 10 it touches 10%.
"""

import time
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import new_store, timed, verdict
from benchmarks.online import DEFINITIONS
from harness.services import redis_server

EVENTS, DAYS = 10_000_000, 100
EVENTS_PER_ENTITY = (100, 10)
VERSIONS = 1_000_000
DAY = 86_400_000_000
TIME = pa.timestamp("us", "UTC")
VIEWS = {
    "windows": DEFINITIONS,
    "and all history": DEFINITIONS.replace("  count =", "  total = sum(amount)  latest = last(amount)\n  count ="),
}
BAD_DAYS = {"latest day": DAYS - 1, "15 days ago": DAYS - 16, "50 days ago": DAYS - 51}
ORDERS = """
entity user { user_id: int }
source orders {
  order_id: int @key  user_id: int  amount: float  time: timestamp @time  changed: timestamp @changed
}
view v from orders by user { spent = sum(amount) over [1d, 30d]  most = max(amount) }
service s { use v.* }
"""


def load_days(store, folder, events, entities):
    """Returns each day's file."""
    random = np.random.default_rng(0)
    start = time.time_ns() // 1_000 - DAYS * DAY
    size = events // DAYS
    files = [folder / f"{day}.parquet" for day in range(DAYS)]
    for day, file in enumerate(files):
        times = pa.array(start + day * DAY + random.integers(0, DAY, size), TIME)
        columns = {"user_id": random.integers(0, entities, size), "amount": random.exponential(20, size), "time": times}
        pq.write_table(pa.table(columns), file)
        store.ingest("events", file)
    return files


def revert_and_restore(store, file):
    """Returns the seconds that the revert took."""
    [load] = [load for load in store.loads("events") if load.files[0].endswith(f"/{file.name}")]
    seconds, _ = timed(store.revert, "events", load.id)
    store.ingest("events", file)
    store.materialize()
    return seconds


def reverts(folder, url, events, rounds):
    print(f"\nRevert one day of {DAYS}, in a log of {events:,} events (median of {rounds})")
    for per_entity in EVENTS_PER_ENTITY:
        entities = events // per_entity
        project = folder / str(entities)
        store = new_store(project, DEFINITIONS, f'online_url = "{url}"')
        files = load_days(store, project, events, entities)
        for title, definitions in VIEWS.items():
            (project / "features.feat").write_text(definitions)
            store.apply()
            store.materialize()
            rebuild = median(timed(store.materialize, rebuild=True)[0] for _ in range(rounds))
            print(f"  {entities:,} entities, {title}: a rebuild takes {rebuild:.2f} s")
            for name, day in BAD_DAYS.items():
                seconds = median(revert_and_restore(store, files[day]) for _ in range(rounds))
                share = seconds / rebuild
                print(f"    {name:12} {seconds:6.2f} s   {share:.2f}x ({verdict(share, 0.25, at_most=True)})")
        (project / "features.feat").write_text(DEFINITIONS.partition("view")[0])  # This frees the rows.
        store.apply()
        store.close()


def one_version(folder, url, versions):
    random = np.random.default_rng(1)
    now = time.time_ns() // 1_000
    orders = versions // 3
    order_ids = np.arange(versions) % orders
    placed = (now - random.integers(DAY, DAYS * DAY, orders))[order_ids]
    columns = {
        "order_id": order_ids,
        "user_id": random.integers(0, orders // 10, orders)[order_ids],
        "amount": random.exponential(20, versions),
        "time": pa.array(placed, TIME),
        "changed": pa.array(placed + np.arange(versions), TIME),
    }
    table = pa.table(columns)
    with new_store(folder, ORDERS, f'online_url = "{url}"') as store:
        pq.write_table(table, folder / "orders.parquet")
        store.ingest("orders", folder / "orders.parquet")
        store.materialize()
        changed = pa.array([now], TIME)
        updates = [table.slice(row, 1).set_column(4, "changed", changed) for row in random.integers(0, versions, 21)]
        seconds = median(timed(store.push, "orders", update)[0] for update in updates)
    print(f"\nPush one version to a log of {versions:,}, online on return: {seconds * 1e3:.0f} ms (median of 21)")


def against_rebuild(folder, events=EVENTS, versions=VERSIONS, rounds=3):
    with redis_server() as url:
        reverts(folder, url, events, rounds)
        one_version(folder / "orders", url, versions)
