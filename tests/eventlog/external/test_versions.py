"""A user's own table whose rows are versions."""

import pyarrow as pa
import pytest

from featurectl import InputError
from featurectl.kernels.columns import TIME
from tests.conftest import at, definitions, values
from tests.eventlog.external.test_table import create, user_catalog  # noqa: F401
from tests.eventlog.test_versions import SOURCE, version

TEXT = definitions("total = sum(x)", SOURCE.replace("source events", 'source events from iceberg "shop.events"'))
SCHEMA = pa.schema({"r": pa.string(), "k": pa.string(), "x": pa.float64(), "t": TIME, "c": TIME, "gone": pa.bool_()})


def rows(*versions):
    return pa.Table.from_pylist(list(versions), SCHEMA)


def test_each_rows_newest_version_counts(user_catalog, applied):  # noqa: F811
    table = create(user_catalog, rows(version("a", 1), version("b", 1, x=2.0) | {"c": None}))
    store = applied(TEXT)
    store.materialize()
    table.append(rows(version("a", 3, x=4.0)))
    table.append(rows({"r": "b", "c": at(5), "gone": True}))
    spine = pa.table({"k": ["a"] * 4, "t": [at(second) for second in (1, 2, 4, 6)]})
    assert values(store.get_historical_features("s", spine, "t")) == [(2,), (3,), (6,), (4,)]
    store.materialize()
    assert values(store.get_online_features("s", {"k": ["a"]})) == [(4,)]


def test_versions_whose_order_a_rewrite_has_lost_are_an_error(user_catalog, applied):  # noqa: F811
    table = create(user_catalog, rows(version("a", 1), version("b", 1)))
    table.append(rows(version("a", 1, x=2.0)))
    table.delete("r = 'b'")
    with pytest.raises(InputError, match="rows that differ for r='a'"):
        applied(TEXT).get_historical_features("s", pa.table({"k": ["a"], "t": [at(2)]}), "t")
