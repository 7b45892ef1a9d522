"""The SQL that turns the versions of a keyed source's rows into a view's tiles.

The first stage, `Versions.java`, is keyed by the row. It finds what each version does: which tile the row leaves, and
which it joins. The second, `Members.java`, is one GROUP BY for each series. It keeps the lifted state of each of a
tile's rows, and merges them again after a change.

A tile's revision counts the versions that have come to it and those that have been displaced from it. A job that goes
back to a checkpoint may meet them in another order, but it ends at the same count, which no copy of the tile with
other members has. So the higher revision wins, as for events.
"""

from typing import NamedTuple

from featurectl.compiler import times
from featurectl.compiler.layout import Series, layout_of
from featurectl.compiler.plan import CHANGED, DELETED, Source, View, Window
from featurectl.streaming.flink import schema, states
from featurectl.streaming.flink.expressions import Projection, quote_name, sql_type
from featurectl.streaming.flink.primitives import Primitives
from featurectl.streaming.flink.schema import TileSql, select_list

PLACE = "__place"
"""The field of a seed that has its position in the log. One that only says when an entity last changed has none."""
REACHED = "__reached"
"""The field of a seed that has the time from which its entity's row counts its windows back."""
_AFTER_SEEDS = 2**62
"""This is added to the place of each version that the job reads from the log's topic."""
_OPTIONS = {
    # A row's newest version is never forgotten, because an older one may come at any time.
    "table.exec.state.ttl": "0s",
    # Otherwise each series would have a first stage of its own.
    "table.optimizer.reuse-optimize-block-with-digest-enabled": "true",
}
_CLOCK_SLACK = times.HOUR
"""How long Flink keeps a tile after it has closed, in case the clocks of its machines and of the gate disagree."""


class _SeriesSql(NamedTuple):
    views: list[str]
    """They create a view of each change to one of the series' tiles."""
    insert: str
    """Applies those to the tiles, and writes them to the table `tiles`."""


def keyed_sql(view: View, source: Source) -> TileSql:
    """Returns the SQL of the job of a view whose source has a `@key`."""
    all_series = layout_of(view).series
    # Spelling the series fills the projection with the values that they read.
    projection = Projection()
    statements = [_series_sql(index, series, view, source, projection) for index, series in enumerate(all_series)]
    views = [_versions(view, source), *schema.computed_views(_outcomes(view, source), projection)]
    return TileSql(
        event_columns=schema.event_columns(view, source),
        seed_columns=schema.read_types(view, source) | {quote_name(name): "BIGINT" for name in (PLACE, REACHED)},
        tile_columns=schema.tile_columns(view) | {"revision": "BIGINT"},
        tile_key=schema.tile_key(view),
        views=views + [text for statement in statements for text in statement.views],
        inserts=[statement.insert for statement in statements],
        options=_OPTIONS,
    )


def _versions(view: View, source: Source) -> str:
    """Returns the statement that creates `versions`, of the seeds and of all that comes after them."""
    columns = ", ".join(schema.read_types(view, source))
    return (
        "CREATE TEMPORARY VIEW versions AS\n"
        f"SELECT {columns}, `{PLACE}`, `{REACHED}` FROM seeds\n"
        f"UNION ALL\nSELECT {columns}, {_AFTER_SEEDS} + {schema.PLACE_IN_PARTITION}, CAST(NULL AS BIGINT) FROM events"
    )


def _outcomes(view: View, source: Source) -> str:
    """Returns the query of each version along with what it did to its row."""
    keys = ", ".join(f"CAST({quote_name(key.column)} AS STRING)" for key in view.keys)
    entity = f"CASE WHEN NOT `{DELETED}` AND {schema.has_keys(view)} THEN ARRAY[{keys}] END"
    row = ", ".join(map(quote_name, source.key))
    return (
        f"SELECT *, featurectl_arrive(\n  `{CHANGED}`, `{PLACE}`, {entity}, {quote_name(source.time)}\n"
        f") OVER (PARTITION BY {row} ORDER BY PROCTIME() ROWS UNBOUNDED PRECEDING) AS __outcome\nFROM versions"
    )


def _series_sql(index: int, series: Series, view: View, source: Source, projection: Projection) -> _SeriesSql:
    order = states.Order(quote_name(source.time), quote_name(PLACE), quote_name(CHANGED))
    lifted = {"events": "CAST(1 AS BIGINT)", "log_position": order.position}
    merged = {"events": "COALESCE(SUM(events), 0)"}
    for part in series.parts:
        slots = schema.slot_types(index, part)
        lifted |= states.lift(part, slots, order, projection)
        merged |= states.merge(part.state, slots, order)

    primitives = Primitives()
    finished = {name: primitives.taken_from(sql, "tile") for name, sql in merged.items()}
    views = [_lifted_view(index, series.window, view, lifted), _changes_view(index, view, primitives)]
    return _SeriesSql(views, _insert(index, series.window, view, finished))


def _lifted_view(index: int, window: Window | None, view: View, lifted: dict[str, str]) -> str:
    """Returns the statement that creates a view of each change to a tile, with the slots of its version."""
    selected = {
        name: f"CAST(__entity[{number}] AS {sql_type(key.type)})"
        for number, (name, key) in enumerate(zip(schema.key_names(view), view.keys, strict=True), 1)
    }
    selected["tile_start"] = "__start"
    selected |= {name: name for name in ("__first_changed", "__first_place", "__weight", "__newest", "__joins")}
    length = window.length if window else 0
    step = window.step if window else 0
    return (
        f"CREATE TEMPORARY VIEW lifted_{index} AS\nSELECT\n{select_list(selected | lifted)}\n"
        f"FROM computed, LATERAL TABLE(featurectl_changes(__outcome, {length}, {step}, `{REACHED}`))"
    )


def _changes_view(index: int, view: View, primitives: Primitives) -> str:
    """Returns the statement that creates a view of those changes, each with its version as a member of the tile."""
    passed = ", ".join([*schema.tile_key(view), "__first_changed", "__first_place", "__weight", "__newest"])
    arguments = ",\n  ".join([f"'{primitives.names}'", "__joins", *primitives.arguments])
    return (
        f"CREATE TEMPORARY VIEW changes_{index} AS\n"
        f"SELECT {passed}, featurectl_member(\n  {arguments}\n) AS __member\nFROM lifted_{index}"
    )


def _insert(index: int, window: Window | None, view: View, finished: dict[str, str]) -> str:
    closes = "CAST(NULL AS BIGINT)"
    outlived = closes
    time_to_live = None
    if window:
        # No part of a tile is written before the job's start, or much before its own, so none expires before it closes.
        closes = f"GREATEST(CAST($started AS BIGINT), tile_start) + {schema.lifetime(window)}"
        outlived = f"tile_start + {window.step + window.length}"
        time_to_live = schema.lifetime(window) + _CLOCK_SLACK
    name = f"changes_{index}"
    key = schema.tile_key(view)
    selected = {"`format`": str(schema.VERSIONS_FORMAT), "generation": "$generation", "series": str(index)}
    selected |= {column: column for column in key}
    selected |= {"revision": "tile.revision", "newest": "tile.newest"} | finished
    return (
        f"INSERT INTO tiles ({', '.join(selected)})\nSELECT\n{select_list(selected)}\nFROM (\n"
        f"  SELECT {schema.state_hint(name, time_to_live)} {', '.join(key)}, featurectl_refold(\n"
        f"    __member, __first_changed, __first_place, __weight, __newest,\n"
        f"    {closes}, {outlived}, $on_heap\n  ) AS tile\n"
        f"  FROM {name}\n  GROUP BY {', '.join(key)}\n)"
    )
