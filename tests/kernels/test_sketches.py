"""The sketches hold their documented error, stay bounded, and give one value however their tiles are merged."""

import numpy as np
import pyarrow as pa
import pytest

from featurectl import FeatureStore, StoreError
from featurectl.compiler.layout import layout_of
from featurectl.kernels.fold import TileReader
from featurectl.online.rows import RowFormat
from tests.conftest import at, definitions, event, values, write_project
from tests.online.row_bytes import sealed

pytestmark = pytest.mark.xdist_group("sketches")
SHARES = [0, 0.001, 0.25, 0.5, 0.9, 0.999, 1]
FEATURES = f"""
ints = approx_count_distinct(n) over 1d  floats = approx_count_distinct(x) over 1d
texts = approx_count_distinct(id) over 1d  coarse = approx_count_distinct(id, 8) over 1d
capped = count_distinct(id) over 1d  exact = count_distinct(n, 100000) over 1d
spread = percentile(x, {SHARES}) over 1d
"""
SHAPES = {
    "uniform": lambda pick, size: pick.uniform(-500, 1e5, size),
    "skewed": lambda pick, size: pick.zipf(1.3, size).astype(float),
    "heavy": lambda pick, size: pick.standard_cauchy(size) * 1e3,
    "wide": lambda pick, size: 10 ** pick.uniform(-100, 100, size),
}
SIZES = [1, 10, 300, 999, 3_000, 10_000, 60_000]


@pytest.fixture(scope="module")
def sketched(tmp_path_factory):
    """Returns, for each shape and size, its values and its features."""
    pick = np.random.default_rng(0)
    data = {f"{shape} {size}": make(pick, size) for shape, make in SHAPES.items() for size in SIZES}
    keys = np.repeat(list(data), list(map(len, data.values())))
    x = np.concatenate(list(data.values()))
    events = {"k": keys, "x": x, "n": np.clip(x, -1e18, 1e18).astype(int), "id": np.arange(len(x)).astype(str)}
    with FeatureStore(write_project(tmp_path_factory.mktemp("sketched"), definitions(FEATURES))) as store:
        store.apply()
        store.push("events", events | {"t": pa.array(pick.integers(0, 86_400, len(x)), pa.timestamp("s"))})
        online = store.get_online_features("s", {"k": list(data)}, at(86_400))
        assert values(online) == values(
            store.get_historical_features("s", pa.table({"k": list(data), "t": [at(86_400)] * len(data)}), "t")
        )
    return {key: (data[key], row) for key, row in zip(data, online.to_pylist(), strict=True)}


def test_distinct_counts(sketched):
    errors = []
    for x, row in sketched.values():
        ints = len(np.unique(np.clip(x, -1e18, 1e18).astype(int)))
        assert (row["v__exact"], row["v__capped"]) == (ints, min(len(x), 1_000))
        assert row["v__coarse"] == pytest.approx(len(x), rel=3 * 0.065, abs=1)
        for name, exact in {"ints": ints, "floats": len(np.unique(x)), "texts": len(x)}.items():
            assert row[f"v__{name}"] == pytest.approx(exact, rel=3 * 0.0163, abs=1)
            if exact > 100:
                errors.append(row[f"v__{name}"] / exact - 1)
    assert np.sqrt(np.mean(np.square(errors))) < 0.0163 * 1.2


@pytest.mark.parametrize("shape", SHAPES)
def test_percentiles(sketched, shape):
    for size in SIZES:
        x, row = sketched[f"{shape} {size}"]
        exact = np.quantile(x, SHARES, method="inverted_cdf")
        # Over 4,096 buckets, only the magnitudes within 2^64 of the largest keep their accuracy.
        floor = x.max() / 2.0**63 if shape == "wide" and size > 4_096 else 0
        found = np.array(row["v__spread"])
        kept = np.abs(exact) >= floor
        assert (np.abs(found - exact) <= np.abs(exact) / 128)[kept].all()
        assert (found[~kept] <= floor).all()


def test_a_long_string_is_cut_in_a_list(applied):
    store = applied(definitions("few = last_k(id, 2)  many = last_k(id, 1000)"))
    store.push("events", [event("a", 1, id="é" * 1_500)])
    assert values(store.get_online_features("s", {"k": "a"})) == [(["é" * 1_500], ["é" * 1_000])]


def test_a_damaged_table_is_never_read_out_of_bounds(applied, folder):
    store = applied(definitions("a = last_distinct(id, 3)  b = histogram(id)  c = percentile(x, 0.5)  d = top_k(n, 2)"))
    store.push("events", [event("a", second, second, n=second, id=f"id {second}") for second in range(4)])
    project = store._project
    [view] = project.applied().plan.views
    generations = project.generations(project.applied().namespace)
    [row] = project.online.read([generations.row_prefix(generations.heads([view])[0].generation.id) + b"a"])
    rows = RowFormat("v", layout_of(view))
    reader = TileReader(layout_of(view), view.features)
    refused = 0
    body = row[:-8]
    for at_byte in range(len(body)):
        for byte in (b"\x00", b"\x7f", b"\xff"):
            try:
                tiles = rows.unpack([sealed(view, body[:at_byte] + byte + body[at_byte + 1 :])])
                for column in reader.read(tiles, np.zeros(1, np.int64), 10**7):
                    column.validate(full=True)
            except (StoreError, ValueError):
                refused += 1
    assert refused > len(row) / 4
