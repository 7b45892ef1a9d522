"""A log's events as a DuckDB subquery.

No text of a user's is ever part of one: columns go by their Iceberg field ids, and paths are bound as variables.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, cast

import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.types import FLOAT, INT, TIMESTAMP, Type
from featurectl.offline.duck import Duck
from featurectl.offline.log import ARRIVED, POSITION, Log, Range
from featurectl.offline.manifests import BoundedFile

if TYPE_CHECKING:
    from featurectl.offline.lake import Lake

_SQL_TYPES = {
    "bool": "BOOLEAN",
    "int": "BIGINT",
    "float": "DOUBLE",
    "string": "VARCHAR",
    "timestamp": "TIMESTAMPTZ",
    "vector": "FLOAT[]",
}


def scan_events(duck: Duck, log: Log, names: Iterable[str], within: Range) -> str | None:
    """A subquery with the named columns, each called `field(log, name)`. None if no file has such events."""
    files, conditions, types = log.files(within), within.conditions(log.source.time), types_in(log)
    if not files:
        return None
    names = list(dict.fromkeys([*names, *(name for name, _, _ in conditions)]))
    tests = [f"{field(log, name)} {operator} {_literal(bound, types[name])}" for name, operator, bound in conditions]
    scan = _lake(duck, cast("Lake", log), files, names, within) if log.source.table else _log(duck, log, files, names)
    return scan and f"(SELECT * FROM {scan} WHERE {' AND '.join(tests) or 'true'})"


def _log(duck: Duck, log: Log, files: Sequence[BoundedFile], names: Sequence[str]) -> str:
    duck.read_from(log.storage, {log.path(file): file.data.file_size_in_bytes for file in files})
    twins = {name: twin for name, twin in log.twins.items() if name in names and twin in log.field_ids}
    types = types_in(log) | dict.fromkeys(twins.values(), FLOAT)
    fields = ", ".join(
        f"{log.field_ids[name]}: {{name: '{field(log, name)}', "
        f"type: '{_SQL_TYPES[types[name].kind]}', default_value: NULL}}"
        for name in [*names, *twins.values()]
    )
    scan = duck.parquet("log_files", map(log.path, files), f", schema = MAP {{{fields}}}")
    either = ", ".join(f"coalesce({field(log, t)}, {field(log, n)}) AS {field(log, n)}" for n, t in twins.items())
    return f"(SELECT *{f' REPLACE ({either})' * bool(twins)} FROM {scan})"


def _lake(duck: Duck, lake: "Lake", files: Sequence[BoundedFile], names: Sequence[str], within: Range) -> str | None:
    """No gate has seen these rows, so the wanted columns are checked into scratch, and duplicates left out."""
    id_, time, position = lake.source.id, lake.source.time, field(lake, POSITION)
    events = _spooled(duck, "lake_events", lake, files, list(dict.fromkeys([*names, POSITION])))
    if not events or not id_:
        return events
    ids = _spooled(duck, "lake_ids", lake, lake.with_twins_of(files, within), [id_, time, POSITION])
    twins = f"PARTITION BY {field(lake, id_)}, {field(lake, time)}"
    repeats = f"FROM {ids} WHERE {field(lake, id_)} IS NOT NULL QUALIFY {position} > min({position}) OVER ({twins})"
    return f"(FROM {events} ANTI JOIN (SELECT {position} {repeats}) USING ({position}))" if ids else events


def _spooled(duck: Duck, name: str, lake: "Lake", files: Sequence[BoundedFile], names: Sequence[str]) -> str | None:
    """As with a log's files, a subquery is good until the next is made."""
    path, fields = duck.scratch / f"{name}.parquet", [field(lake, name) for name in names]
    tables = (table.select(names).rename_columns(fields) for table in lake.events_in(files, names))
    first = next(tables, None)
    if first is None:
        return None
    with pq.ParquetWriter(path, first.schema, use_dictionary=False, store_schema=False) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return duck.parquet(name, [str(path)])


def field(log: Log, name: str) -> str:
    return f"c{log.field_ids[name]}"


def types_in(log: Log) -> dict[str, Type]:
    return {column.name: column.type for column in log.source.columns} | {POSITION: INT, ARRIVED: TIMESTAMP}


def _literal(bound: int, type_: Type) -> str:
    return f"make_timestamptz({max(bound, times.EARLIEST):d}::BIGINT)" if type_ == TIMESTAMP else f"{bound:d}"
