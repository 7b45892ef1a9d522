"""Reads a Delta table's change feed as the versions of its rows.

The feed gives, for each commit and in no order, the rows that it took out and those that it put in. A row that was put
in is a new version, unless it equals the only one of its key that was taken out, as after an overwrite. A key that was
only taken out is deleted.
"""

import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.plan import Source
from featurectl.eventlog.declared import declared_columns
from featurectl.eventlog.duck import Duck
from featurectl.formats.convert import convert_columns
from featurectl.formats.fields import flattened
from featurectl.formats.frames import frame_of
from featurectl.kernels.columns import TIME, whole
from featurectl.sync.delta.table import Table
from featurectl.sync.origin import Rows

_MOST_ROWS = 1_000_000
_PUT_IN = pa.array(["insert", "update_postimage"])


def changes(duck: Duck, table: Table, source: Source, first: int, last: int) -> Rows | None:
    """Returns the changes of the versions from first to last, in order, or None if they are too many for memory."""
    feed = _read(table, first, last)
    if feed is None:
        return None
    rows = pa.table({name: feed[own] for name, own in table.columns.items()})
    typed, problems = convert_columns(declared_columns(flattened(frame_of(rows, ""), source), source), source.columns)
    names = {column.name: f"c{index}" for index, column in enumerate(source.columns)}
    change_type = feed["_change_type"].cast(pa.string())
    listed = duck.table(
        "feed",
        {
            **{own: typed[name] for name, own in names.items()},
            "n": pa.arange(0, feed.num_rows),
            "version": feed["_commit_version"],
            "is_in": pc.is_in(change_type, _PUT_IN),
            "is_update": pc.starts_with(change_type, "update"),
        },
    )
    bad = duck.table("feed_problems", {"n": pa.array(problems, pa.int64())})
    key = ", ".join(names[name] for name in source.key)
    has_key = " AND ".join(f"{names[name]} IS NOT NULL" for name in source.key)
    stamp = names[source.changed] if source.changed else "NULL::BIGINT"
    order = duck.fetch(f"""
        SELECT n, NOT is_in AS deleted, is_in AND is_update AND NOT bool_or(NOT is_in) OVER of_row AS rekeyed
        FROM {listed}
        WINDOW of_row AS (PARTITION BY version, {key}), equal AS (PARTITION BY version, {", ".join(names.values())})
        QUALIFY CASE
            WHEN is_in THEN n IN (FROM {bad}) OR count_if(NOT is_in) OVER of_row > 1
                OR NOT bool_or(NOT is_in AND n NOT IN (FROM {bad})) OVER equal
            ELSE {has_key} AND NOT bool_or(is_in) OVER of_row AND n = min(n) OVER of_row
        END
        ORDER BY version, is_in, {stamp}, n
    """)
    kept = order["n"]
    deleted = whole(order["deleted"])
    # A delete needs only its key. Its other values may be those of a row that was set aside as bad.
    key_names = table.key_names
    or_null = pc.if_else(deleted, None, kept)
    values = {name: rows[name].take(kept if name in key_names else or_null) for name in rows.column_names}
    committed = whole(feed["_commit_timestamp"].take(kept)).cast(TIME)
    return Rows(frame_of(pa.table(values), "the table"), committed, deleted, whole(order["rekeyed"]))


def _read(table: Table, first: int, last: int) -> pa.Table | None:
    reader = pa.RecordBatchReader.from_stream(table.delta.load_cdf(first, last))
    # Arrow cannot pick rows of the views in which deltalake gives text.
    schema = pa.schema([field.with_type(_without_views(field.type)) for field in reader.schema])
    batches = []
    rows = 0
    for batch in reader.cast(schema):
        batches.append(batch)
        rows += len(batch)
        if rows > _MOST_ROWS:
            return None
    return pa.Table.from_batches(batches, schema)


def _without_views(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type_):
        return pa.struct([field.with_type(_without_views(field.type)) for field in type_])
    if pa.types.is_list(type_):
        return pa.list_(_without_views(type_.value_type))
    if pa.types.is_map(type_):
        return pa.map_(_without_views(type_.key_type), _without_views(type_.item_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(type_, type_)
