"""DuckDB, which scans, sorts and spills.

No text of a user's is ever part of a query: columns go by their Iceberg field ids, and paths are bound as variables.
"""

import glob
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.types import FLOAT, INT, TIMESTAMP, Type
from featurectl.errors import StoreError
from featurectl.offline.log import ARRIVED, POSITION, Log, Range
from featurectl.workspace import Workspace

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

    def table(self, name: str, columns: Mapping[str, object]) -> str:
        self._connection.register(name, pa.table(dict(columns)))
        return name

    def parquet(self, name: str, paths: Iterable[str], options: str = "") -> str:
        self._connection.execute(f"SET VARIABLE {name} = ?", [[glob.escape(path) for path in paths]])
        return f"read_parquet(getvariable('{name}'), hive_partitioning = false{options})"

    def events(self, log: Log, names: Iterable[str], within: Range) -> str | None:
        """A subquery with the named columns, each called `field(log, name)`. None if no file has such events."""
        paths = [log.path(file) for file in log.files(within)]
        if not paths:
            return None
        conditions = within.conditions(log.source.time)
        names = dict.fromkeys([*names, *(name for name, _, _ in conditions)])
        twins = {name: twin for name, twin in log.twins.items() if name in names and twin in log.field_ids}
        types = types_in(log) | dict.fromkeys(twins.values(), FLOAT)
        fields = ", ".join(
            f"{log.field_ids[name]}: {{name: '{field(log, name)}', "
            f"type: '{_SQL_TYPES[types[name].kind]}', default_value: NULL}}"
            for name in [*names, *twins.values()]
        )
        tests = [
            f"{field(log, name)} {operator} {_literal(bound, types[name])}" for name, operator, bound in conditions
        ]
        scan = self.parquet("log_files", paths, f", schema = MAP {{{fields}}}")
        either = ", ".join(f"coalesce({field(log, t)}, {field(log, n)}) AS {field(log, n)}" for n, t in twins.items())
        return f"(SELECT *{f' REPLACE ({either})' * bool(twins)} FROM {scan} WHERE {' AND '.join(tests) or 'true'})"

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
    with workspace.scratch() as scratch:
        config: dict[str, str | bool | int | float | list[str]] = {
            # The rest is for the spine, the bucket being swept and the result.
            "memory_limit": f"{workspace.settings.memory // 4}B",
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
                yield Duck(connection, scratch, threads)
        except duckdb.OutOfMemoryException:
            raise StoreError("sorting the events needs more memory", "raise the setting `memory`") from None
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            hint = "check that the warehouse's files are intact, and that the disk has room"
            raise StoreError(f"reading the log failed: {str(error).splitlines()[0]}", hint) from None
