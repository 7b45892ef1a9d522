"""The point-in-time join: against Polars' rolling windows, and against itself at ten times the size."""

import os
import time
from statistics import median

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import in_new_process, new_store, timed, verdict
from featurectl import FeatureStore

DEFINITIONS = """
entity user { user_id: int }
source events { user_id: int  amount: float  time: timestamp @time }
view v from events by user {
  count = count() over [1h, 1d, 7d]
  sum = sum(amount) over [1h, 1d, 7d]
  max = max(amount) over [1h, 1d, 7d]
}
service s { use v.* }
"""
HOUR = 3_600_000_000
START, SPAN = 1_704_067_200_000_000, 30 * 24 * HOUR
CHECKED_ROWS = 2_000


def prepare(folder, scale):
    """10M events, 1M spine rows and 100k Zipf(1.2) keys, times `scale`, in no order, over 30 days."""
    random = np.random.default_rng(0)
    weights = np.cumsum(np.arange(1, 100_000 * scale + 1) ** -1.2)
    names = random.permutation(len(weights))

    def rows(count, align=0):
        keys = names[np.searchsorted(weights, random.random(count) * weights[-1])]
        times = START + random.integers(0, SPAN, count)
        times[:align] -= times[:align] % (6 * HOUR)
        return {"user_id": keys, "time": pa.array(times, pa.timestamp("us", "UTC"))}

    store = new_store(folder, DEFINITIONS)
    files = [folder / f"events-{index}.parquet" for index in range(5 * scale)]
    for file in files:
        pq.write_table(pa.table({**rows(2_000_000), "amount": random.exponential(20, 2_000_000)}), file)
    # On a step's boundary a stepped window is an exact one, so there the two engines must give the same values.
    pq.write_table(pa.table(rows(1_000_000 * scale, CHECKED_ROWS)), folder / "spine.parquet")
    return timed(store.ingest, "events", files)[0]


def ours(folder):
    return FeatureStore(folder).get_historical_features("s", pq.read_table(folder / "spine.parquet"), time="time")


def polars(folder):
    events = pl.scan_parquet(folder / "events-*.parquet").with_columns(one=pl.lit(1, pl.Int32))
    spine = pl.scan_parquet(folder / "spine.parquet").with_row_index("row")
    # Amounts are positive, so a spine row of 0 disturbs neither a sum nor a maximum.
    spine = spine.with_columns(amount=pl.lit(0.0), one=pl.lit(0, pl.Int32))
    rolling = {
        "count": pl.col("one").rolling_sum_by,
        "sum": pl.col("amount").rolling_sum_by,
        "max": pl.col("amount").rolling_max_by,
    }
    features = {
        f"v__{name}_{window}": roll("time", window, closed="left").over("user_id")
        for name, roll in rolling.items()
        for window in ("1h", "1d", "7d")
    }
    both = pl.concat([events, spine], how="diagonal").sort("user_id", "time").with_columns(**features)
    return both.filter(pl.col("row").is_not_null()).sort("row").select("user_id", "time", *features).collect()


def bare_sort(folder):
    """The floor of a join: DuckDB reads the same events, and puts them in the order that a sweep needs."""
    return duckdb.read_parquet(str(folder / "events-*.parquet")).order("user_id, time").to_arrow_table()


def against_polars(folder):
    folder /= "project"
    prepare(folder, 1)
    mine, theirs = pl.from_arrow(ours(folder)), polars(folder)
    for name in mine.columns[2:]:
        np.testing.assert_allclose(*(frame[name][:CHECKED_ROWS].fill_null(0) for frame in (mine, theirs)), 1e-9, 1e-6)
    runs = [[timed(work, folder)[0] for work in (ours, polars, bare_sort)] for _ in range(5)]
    our_time, their_time, floor = map(median, zip(*runs, strict=True))
    ratio = their_time / our_time
    print("\nJoin: 10M events, 1M spine rows, 100k Zipf(1.2) keys, count/sum/max over 1h/1d/7d (median of 5)")
    print(f"  featurectl from Iceberg {our_time:6.2f} s")
    print(f"  Polars from Parquet     {their_time:6.2f} s   {ratio:.1f}x ({verdict(ratio, 1.5)})")
    print(f"  a bare sort in DuckDB   {floor:6.2f} s")


def _one_job(folder):
    FeatureStore(folder).get_historical_features("s", [{"user_id": 0, "time": "2024-01-02"}], time="time")
    return timed(ours, folder)[0]


def at_ten_times(folder):
    print("\nJoin at ten times the events, spine rows and keys (median of 3 jobs, each in a new process)")
    ingests = {scale: in_new_process(prepare, folder / f"x{scale}", scale) for scale in (1, 10)}
    jobs = {scale: [] for scale in ingests}
    for scale in [*jobs] * 3:
        # A virtual machine hands freed memory back to its host after a moment, and is slow to get it again.
        # Without the pause, only the small job would fit in what the job before it had just freed.
        os.sync()
        time.sleep(10)
        jobs[scale].append(in_new_process(_one_job, folder / f"x{scale}"))
    seconds = {scale: median(taken for taken, _ in runs) for scale, runs in jobs.items()}
    for scale, (ingest, ingest_peak) in ingests.items():
        peak = max(peak for _, peak in jobs[scale]) / 1e9
        print(
            f"  {10 * scale:3}M events {seconds[scale]:6.2f} s, peak {peak:.2f} GB"
            f"   (ingest {ingest:.1f} s, peak {ingest_peak / 1e9:.2f} GB)"
        )
    ratio = seconds[10] / seconds[1]
    print(f"  {ratio:.1f}x the time ({verdict(ratio, 13, True)}), in {peak:.2f} GB ({verdict(peak, 4, True)})")
