"""One key with up to a million events: the join and the tiles of every aggregate, as the key grows."""

import numpy as np
import pyarrow as pa

from benchmarks.measure import alternating, new_store, verdict
from featurectl.compiler import times
from featurectl.compiler.aggregates import AGGREGATES

SIZES, DAYS = (250_000, 500_000, 1_000_000), 30
CALLS = {
    **{name: f"{name}(x, 10)" for name in ("last_k", "first_k", "top_k", "bottom_k")},
    **{name: f"{name}(id)" for name in ("count_distinct", "approx_count_distinct")},
    "last_distinct": "last_distinct(kind, 10)",
    "histogram": "histogram(kind)",
    "percentile": "percentile(x, [0.5, 0.99])",
    "decayed_sum": "decayed_sum(x, 1h)",
    "decayed_count": "decayed_count(1h)",
}


def definitions(call):
    return f"""
    entity key {{ k: int }}
    source events {{ k: int  x: float  id: string  kind: string  e: vector(8)  t: timestamp @time }}
    view v from events by key {{ f = {call} over [1d, 30d]  always = {call} }}
    service s {{ use v.* }}
    """


def rows(pick, size):
    stamps = pa.array(pick.integers(0, DAYS * times.DAY, size), pa.timestamp("us", "UTC"))
    return {"k": np.zeros(size, np.int64), "t": stamps}


def events(pick, size):
    texts = {"id": pick.integers(0, size, size), "kind": pick.zipf(1.5, size) % 50}
    vectors = pa.FixedSizeListArray.from_arrays(pick.normal(size=8 * size).astype(np.float32), 8)
    more = {name: pa.array(values).cast(pa.string()) for name, values in texts.items()}
    return pa.table(rows(pick, size) | more | {"x": pick.lognormal(3, 1.5, size), "e": vectors})


def as_it_grows(folder):
    pick, stores, spines = np.random.default_rng(0), {}, {}
    for size in SIZES:
        stores[size], spines[size] = (
            new_store(folder / str(size), definitions("count()")),
            pa.table(rows(pick, size // 10)),
        )
        stores[size].push("events", events(pick, size))
    print(f"\nOne key with {', '.join(f'{size:,}' for size in SIZES)} events, and a tenth as many spine rows: seconds")
    print(f"  {'':28}{'join':>23}{'materialize':>23}   growth, where 4x is linear")
    for call in [*(CALLS.get(name, f"{name}(x)") for name in AGGREGATES), "avg(e)"]:
        for size, store in stores.items():
            (folder / str(size) / "features.feat").write_text(definitions(call))
            store.apply()
        joins = {str(n): lambda n=n: stores[n].get_historical_features("s", spines[n], "t") for n in SIZES}
        builds = {str(n): lambda n=n: stores[n].materialize(rebuild=True) for n in SIZES}
        taken = [list(alternating(3, **works).values()) for works in (joins, builds)]
        growths = [seconds[-1] / seconds[0] for seconds in taken]
        cells = "".join(f"{' '.join(f'{one:.2f}' for one in seconds):>23}" for seconds in taken)
        print(f"  {call:28}{cells}   {growths[0]:.1f}x {growths[1]:.1f}x ({verdict(max(growths), 5, at_most=True)})")
