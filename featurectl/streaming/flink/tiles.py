"""The SQL that turns a view's events into its tiles.

Each event is lifted to a tile of its own. Those and the seed tiles are merged by one GROUP BY for each series, and
every change to a tile goes out as the whole tile.
"""

from dataclasses import dataclass

from featurectl.compiler import times
from featurectl.compiler.aggregates.contract import State, Table
from featurectl.compiler.layout import Part, Series, layout_of
from featurectl.compiler.plan import Source, View
from featurectl.compiler.types import BOOL, FLOAT, NULL, STRING, Type
from featurectl.streaming.flink.expressions import Projection, quote_name, sql_type

FORMAT = 1
"""Of tile messages."""
ROW, _ROWS = "__row", 2**20
"""The field that orders the events within one message of the log's topic, and a bound on it."""
_PLACE = {f"`{ROW}`": "BIGINT", "`__offset`": "BIGINT METADATA FROM 'offset' VIRTUAL"}
# Events with the same time share a partition, so this orders them as the log does.
_POSITION = f"`__offset` * {_ROWS} + `{ROW}`"


@dataclass(frozen=True)
class TileSql:
    """Reads the tables `events` and `seeds`, and writes `tiles`. In `inserts`, `$generation` stands for its id."""

    event_columns: dict[str, str]
    tile_columns: dict[str, str]
    tile_key: list[str]
    views: list[str]
    inserts: list[str]


def slot_name(series: int, slot: int) -> str:
    return f"s{series}_{slot}"


def tile_sql(view: View, source: Source) -> TileSql:
    layout, projection = layout_of(view), Projection()
    read = {source.time, *(key.column for key in view.keys), *(name for f in view.features for name in f.columns)}
    keys = {f"k{index}": key for index, key in enumerate(view.keys)}
    statements = [_series(index, series, view, source, projection) for index, series in enumerate(layout.series)]

    known = " AND ".join(f"{quote_name(key.column)} IS NOT NULL" for key in view.keys)
    selects = [f"SELECT * FROM events WHERE {known}"]
    for depth, layer in enumerate(projection.layers):
        named = "".join(f",\n  {sql} AS {name}" for name, sql in layer.items())
        selects.append(f"SELECT *{named}\nFROM layer_{depth}")
    names = [*(f"layer_{depth}" for depth in range(len(projection.layers))), "computed"]
    return TileSql(
        {quote_name(c.name): sql_type(c.type) for c in source.columns if c.name in read} | _PLACE,
        {"`format`": "INT", "generation": "STRING", "series": "INT"}
        | {name: sql_type(key.type) for name, key in keys.items()}
        | dict.fromkeys(("tile_start", "events", "newest"), "BIGINT")
        | {
            name: type_
            for index, s in enumerate(layout.series)
            for p in s.parts
            for name, type_ in _slots(index, p).items()
        },
        # Exactly the GROUP BY's columns: with `series` too, Flink would send a tombstone before each update.
        [*keys, "tile_start"],
        [f"CREATE TEMPORARY VIEW {name} AS\n{select}" for name, select in zip(names, selects, strict=True)]
        + [partials for partials, _ in statements],
        [insert for _, insert in statements],
    )


def _slots(series: int, part: Part) -> dict[str, str]:
    """A slot that holds an argument unchanged travels as text, whatever its type."""
    state = part.state
    if isinstance(state, Table):
        return {slot_name(series, part.offset): "BYTES"}
    return {
        slot_name(series, part.offset + slot): (
            "STRING" if slot == state.value_slot else "DOUBLE" if isinstance(empty, float) else "BIGINT"
        )
        for slot, empty in enumerate(state.empty)
    }


def _series(index: int, series: Series, view: View, source: Source, projection: Projection) -> tuple[str, str]:
    time, keys = quote_name(source.time), [f"k{number}" for number in range(len(view.keys))]
    start = f"{time} - MOD({time} + {-times.EARLIEST}, {series.window.step})" if series.window else "CAST(0 AS BIGINT)"
    lifted = {name: quote_name(key.column) for name, key in zip(keys, view.keys, strict=True)}
    lifted |= {"tile_start": start, "events": "CAST(1 AS BIGINT)", "newest": time}
    merged = {"events": "SUM(events)", "newest": "MAX(newest)"}
    for part in series.parts:
        slots = _slots(index, part)
        lifted |= _lift(part, slots, time, projection)
        merges = (sql.format(*slots, position="log_position") for sql in _merges(part.state))
        merged |= {name: f"CAST({sql} AS {slots[name]})" for name, sql in zip(slots, merges, strict=True)}

    name = f"partials_{index}"
    partials = (
        f"CREATE TEMPORARY VIEW {name} AS\nSELECT\n{_columns(lifted | {'log_position': _POSITION})}\nFROM computed\n"
        # A seed's events are all earlier in the log than any that the job reads.
        f"UNION ALL\nSELECT {', '.join(lifted)}, -1 FROM seeds WHERE series = {index}"
    )
    window = series.window
    ttl = times.format_duration(window.length + window.step + times.MAX_AHEAD + times.HOUR) if window else "0s"
    constants = {"`format`": str(FORMAT), "generation": "$generation", "series": str(index)}
    selected = constants | {column: column for column in (*keys, "tile_start")} | merged
    insert = (
        f"INSERT INTO tiles ({', '.join(selected)})\n"
        f"SELECT /*+ STATE_TTL('{name}' = '{ttl.replace('m', 'min')}') */\n{_columns(selected)}\n"
        f"FROM {name}\nGROUP BY {', '.join(keys)}, tile_start"
    )
    return partials, insert


def _merges(state: State | Table) -> tuple[str, ...]:
    if isinstance(state, State):
        return state.sql_merge
    return (f"featurectl_table({{0}}, '{' '.join(map(str, state.options))}')",)


def _entry(table: Table, type_: Type, value: str, time: str) -> str:
    """A table of one entry, as `kernels/tables/entries.py` makes it."""
    if type_.size:
        return f"featurectl_vector_entry({value})"
    text = rank = f"SUBSTRING({value} FROM 1 FOR {table.characters})" if table.holds == STRING else value
    if type_ == STRING:
        rank = f"featurectl_text_{'hash' if table.hashes else 'rank'}({text})"
    elif type_ == FLOAT or table.takes_floats:
        rank = f"featurectl_float_rank({value})"
    given = f"featurectl_hash({rank})" if table.hashes else rank
    slots = [*(sql.format(value=given, time=time, position=_POSITION) for sql in table.sql_lift), rank][: table.width]
    listed = ", ".join(f"CAST({sql} AS BIGINT)" for sql in slots)
    return f"featurectl_entry(ARRAY[{listed}], {text if table.holds == STRING else 'CAST(NULL AS STRING)'})"


def _lift(part: Part, slots: dict[str, str], time: str, projection: Projection) -> dict[str, str]:
    """An event that the aggregate passes over has null in every slot, which SQL's aggregates skip."""
    conditions = [projection.column(part.where)] if part.where else []
    state, value, type_ = part.state, "", NULL
    if part.argument:
        value, type_ = projection.column(part.argument), part.argument.type
        conditions += [] if state.keeps_nulls else [f"{value} IS NOT NULL"]
        if type_ == BOOL:
            value = f"CAST({value} AS BIGINT)"
        if state.takes_floats and type_ != FLOAT:
            value = f"CAST({value} AS DOUBLE)"
    if isinstance(state, Table):
        lifted = dict.fromkeys(slots, _entry(state, type_, value, time))
    else:
        value = f"JSON_STRING({value})" if type_.size else value
        lifted = {
            name: f"CAST({sql.format(value=value, time=time)} AS {slot_type})"
            for (name, slot_type), sql in zip(slots.items(), state.sql_lift, strict=True)
        }
    when = " AND ".join(conditions)
    return {name: f"CASE WHEN {when} THEN {sql} END" for name, sql in lifted.items()} if when else lifted


def _columns(columns: dict[str, str]) -> str:
    return ",\n".join(f"  {sql}" + f" AS {name}" * (sql != name) for name, sql in columns.items())
