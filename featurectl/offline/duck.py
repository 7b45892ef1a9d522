"""DuckDB, which scans, sorts and spills.

No text of a user's is ever part of a query: columns go by their Iceberg field ids, and paths are bound as variables.
"""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.compiler import times
from featurectl.compiler.types import FLOAT, INT, TIMESTAMP, Type
from featurectl.errors import StoreError
from featurectl.offline.log import ARRIVED, POSITION, Log, Range
from featurectl.offline.manifests import BoundedFile
from featurectl.storage import S3, Bucket
from featurectl.workspace import Workspace

if TYPE_CHECKING:
    from featurectl.offline.bucketfs import BucketFiles
    from featurectl.offline.lake import Lake

_SQL_TYPES = {
    "bool": "BOOLEAN",
    "int": "BIGINT",
    "float": "DOUBLE",
    "string": "VARCHAR",
    "timestamp": "TIMESTAMPTZ",
    "vector": "FLOAT[]",
}
_BATCH_BYTES = 16 << 20
_Item = TypeVar("_Item")


class Duck:
    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch: Path, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._connection = connection
        self.scratch = scratch
        self.bucket: BucketFiles | None = None

    def table(self, name: str, columns: Mapping[str, object]) -> str:
        self._connection.register(name, pa.table(dict(columns)))
        return name

    def parquet(self, name: str, paths: Iterable[str], options: str = "") -> str:
        literal = [path if path.startswith(S3) else glob.escape(path) for path in paths]
        self._connection.execute(f"SET VARIABLE {name} = ?", [literal])
        return f"read_parquet(getvariable('{name}'), hive_partitioning = false{options})"

    def events(self, log: Log, names: Iterable[str], within: Range) -> str | None:
        """A subquery with the named columns, each called `field(log, name)`. None if no file has such events."""
        files, conditions, types = log.files(within), within.conditions(log.source.time), types_in(log)
        if not files:
            return None
        names = list(dict.fromkeys([*names, *(name for name, _, _ in conditions)]))
        tests = [
            f"{field(log, name)} {operator} {_literal(bound, types[name])}" for name, operator, bound in conditions
        ]
        scan = self._lake(cast("Lake", log), files, names, within) if log.source.table else self._log(log, files, names)
        return scan and f"(SELECT * FROM {scan} WHERE {' AND '.join(tests) or 'true'})"

    def _log(self, log: Log, files: Sequence[BoundedFile], names: Sequence[str]) -> str:
        if isinstance(log.storage, Bucket):
            from featurectl.offline.bucketfs import BucketFiles

            if self.bucket is None:
                self.bucket = BucketFiles(log.storage)
                self._connection.register_filesystem(self.bucket)
            self.bucket.sizes = {log.path(file): file.data.file_size_in_bytes for file in files}
        twins = {name: twin for name, twin in log.twins.items() if name in names and twin in log.field_ids}
        types = types_in(log) | dict.fromkeys(twins.values(), FLOAT)
        fields = ", ".join(
            f"{log.field_ids[name]}: {{name: '{field(log, name)}', "
            f"type: '{_SQL_TYPES[types[name].kind]}', default_value: NULL}}"
            for name in [*names, *twins.values()]
        )
        scan = self.parquet("log_files", map(log.path, files), f", schema = MAP {{{fields}}}")
        either = ", ".join(f"coalesce({field(log, t)}, {field(log, n)}) AS {field(log, n)}" for n, t in twins.items())
        return f"(SELECT *{f' REPLACE ({either})' * bool(twins)} FROM {scan})"

    def _lake(self, lake: "Lake", files: Sequence[BoundedFile], names: Sequence[str], within: Range) -> str | None:
        """No gate has seen these rows, so the wanted columns are checked into scratch, and duplicates left out."""
        id_, time, position = lake.source.id, lake.source.time, field(lake, POSITION)
        events = self._spooled("lake_events", lake, files, list(dict.fromkeys([*names, POSITION])))
        if not events or not id_:
            return events
        ids = self._spooled("lake_ids", lake, lake.with_twins_of(files, within), [id_, time, POSITION])
        twins = f"PARTITION BY {field(lake, id_)}, {field(lake, time)}"
        repeats = f"FROM {ids} WHERE {field(lake, id_)} IS NOT NULL QUALIFY {position} > min({position}) OVER ({twins})"
        return f"(FROM {events} ANTI JOIN (SELECT {position} {repeats}) USING ({position}))" if ids else events

    def _spooled(self, name: str, lake: "Lake", files: Sequence[BoundedFile], names: Sequence[str]) -> str | None:
        """As with a log's files, a subquery is good until the next is made."""
        path, fields = self.scratch / f"{name}.parquet", [field(lake, name) for name in names]
        tables = (table.select(names).rename_columns(fields) for table in lake.events_in(files, names))
        first = next(tables, None)
        if first is None:
            return None
        with pq.ParquetWriter(path, first.schema, use_dictionary=False, store_schema=False) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        return self.parquet(name, [str(path)])

    def fetch(self, query: str) -> pa.Table:
        return self._connection.sql(query).to_arrow_table()

    def stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        yield from self._connection.sql(query).to_arrow_reader(rows)

    def one_ahead(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """The same items, each made in a thread while the caller has the one before. The kernels release the GIL."""
        pool = self._cleanup.enter_context(ThreadPoolExecutor(1))
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def rows_per_batch(types: Iterable[Type]) -> int:
    return max(16, _BATCH_BYTES // sum(type_.usual_bytes for type_ in types))


def field(log: Log, name: str) -> str:
    return f"c{log.field_ids[name]}"


def types_in(log: Log) -> dict[str, Type]:
    return {column.name: column.type for column in log.source.columns} | {POSITION: INT, ARRIVED: TIMESTAMP}


def _literal(bound: int, type_: Type) -> str:
    return f"make_timestamptz({max(bound, times.EARLIEST):d}::BIGINT)" if type_ == TIMESTAMP else f"{bound:d}"


@contextmanager
def connect(workspace: Workspace) -> Iterator[Duck]:
    with workspace.scratch() as scratch, connect_in(scratch, workspace.settings.memory) as duck:
        yield duck


@contextmanager
def connect_in(scratch: Path, memory: int) -> Iterator[Duck]:
    """`memory` is for the whole job, as the setting is."""
    config: dict[str, str | bool | int | float | list[str]] = {
        # The rest is for the spine, the bucket being swept and the result.
        "memory_limit": f"{memory // 4}B",
        "temp_directory": str(scratch / "spill"),
        "preserve_insertion_order": False,
        "enable_external_file_cache": False,
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
    }
    try:
        with duckdb.connect(config=config) as connection, ExitStack() as threads:
            with suppress(duckdb.InvalidInputException):  # In Jupyter without ipywidgets, where it is off.
                connection.execute("SET enable_progress_bar = false")
            duck = Duck(connection, scratch, threads)
            try:
                yield duck
            except (duckdb.Error, OSError):
                if duck.bucket and duck.bucket.failure:
                    raise duck.bucket.failure from None
                raise
    except duckdb.OutOfMemoryException:
        raise StoreError("sorting the events needs more memory", "raise the setting `memory`") from None
    except duckdb.Error as error:
        # A damaged file can give the base class.
        if type(error) not in (duckdb.IOException, duckdb.InvalidInputException, duckdb.Error):
            raise
        hint = "check that the warehouse's files are intact, and that the disk has room"
        raise StoreError(f"reading the log failed: {str(error).splitlines()[0]}", hint) from None
