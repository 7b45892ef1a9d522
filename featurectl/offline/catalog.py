"""Finds, creates and widens the logs of a project's sources."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TypeVar

from pyiceberg import types as iceberg
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import NoSuchTableError, TableAlreadyExistsError
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table
from pyiceberg.transforms import MonthTransform
from sqlalchemy.exc import SQLAlchemyError

from featurectl.compiler.plan import Column, Source
from featurectl.compiler.types import INT, TIMESTAMP, Type
from featurectl.errors import ConflictError, InputError, StoreError, newer_format
from featurectl.offline.datafiles import MONTH
from featurectl.offline.log import ARRIVED, POSITION, Log
from featurectl.offline.warehouse import FOLDER_PROPERTY, WarehouseIO
from featurectl.workspace import Workspace

FORMAT = "1"
_ATTEMPTS = 20
_Result = TypeVar("_Result")
_FORMAT = "featurectl.format"
_TYPES: dict[str, iceberg.IcebergType] = {
    "bool": iceberg.BooleanType(),
    "int": iceberg.LongType(),
    "float": iceberg.DoubleType(),
    "string": iceberg.StringType(),
    "timestamp": iceberg.TimestamptzType(),
}
_TABLE_PROPERTIES = {
    _FORMAT: FORMAT,
    # A commit that lost a race has stale positions, and may hold duplicates: the gate redoes it, not PyIceberg.
    "commit.retry.num-retries": "0",
    "commit.manifest-merge.enabled": "true",
    "commit.manifest.min-count-to-merge": "30",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "20",
}


class Logs:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._namespace = workspace.settings.project
        warehouse = workspace.settings.warehouse.removeprefix("file://")
        if "://" in warehouse:
            raise InputError("the setting `warehouse` is not a local folder", "give a path on this machine")
        self._folder = workspace.root / warehouse / f"{self._namespace}.db"

    def open(self, source: Source) -> Log:
        table = self._load(source)
        if table is None:
            hint = "check the setting `catalog_url`, or run `featurectl apply` to start an empty log"
            raise StoreError(f"the catalog has no log for source `{source.name}`", hint)
        return Log(table, source)

    def commit(self, source: Source, change: Callable[[Log], _Result]) -> _Result:
        """Makes a change to the log as it is now, and again from the start if another writer gets in first."""
        with self._workspace.lock(f"log-{source.name}"):
            for attempt in range(1, _ATTEMPTS):
                with suppress(ConflictError):
                    return change(self.open(source))
                time.sleep(0.02 * attempt)
            return change(self.open(source))

    def check(self, source: Source) -> None:
        """Refuses a declaration under which the events already in the log would be misread."""
        if source.table:
            hint = "leave out `from iceberg`, and load the table's Parquet files with `featurectl ingest`"
            raise InputError(f"source `{source.name}`: reading an Iceberg table in place is not supported", hint)
        table = self._load(source)
        if table and table.current_snapshot() and (conflict := _conflict(table, source)):
            raise InputError(
                f"source `{source.name}` already has events, and {conflict}",
                "undo that change; or give the column or the source a new name, and ingest the events again",
            )

    def prepare(self, source: Source) -> None:
        """Makes the log ready for this declaration. Columns are only ever added, so older plans still read it."""
        with self._workspace.lock(f"log-{source.name}"), _failures():
            self.check(source)
            table = self._load(source)
            if table and _conflict(table, source):
                self._catalog.drop_table(table.name())
                table = None
            if table is None:
                self._create(source)
            elif added := [c for c in source.columns if c.name not in {f.name for f in table.schema().fields}]:
                with table.update_schema() as update:
                    for column in added:
                        update.add_column((column.name,), _iceberg_type(column.type, 0), doc=str(column.type))

    @cached_property
    def _catalog(self) -> SqlCatalog:
        properties = {
            "uri": self._workspace.database_url(self._workspace.settings.catalog_url),
            "py-io-impl": f"{WarehouseIO.__module__}.{WarehouseIO.__name__}",
            FOLDER_PROPERTY: str(self._folder),
        }
        with self._workspace.lock("catalog"):
            catalog = SqlCatalog("featurectl", **properties)
            catalog.create_namespace_if_not_exists(self._namespace)
        return catalog

    def close(self) -> None:
        if "_catalog" in vars(self):
            self._catalog.close()

    def _load(self, source: Source) -> Table | None:
        with _failures():
            try:
                table = self._catalog.load_table((self._namespace, source.name))
            except NoSuchTableError:
                return None
        if table.properties.get(_FORMAT) != FORMAT:
            raise newer_format(f"the log of `{source.name}`", table.properties.get(_FORMAT))
        return table

    def _create(self, source: Source) -> None:
        columns = (*source.columns, Column(ARRIVED, TIMESTAMP), Column(POSITION, INT))
        schema = Schema(
            *(
                iceberg.NestedField(id_, c.name, _iceberg_type(c.type, len(columns) + id_), doc=str(c.type))
                for id_, c in enumerate(columns, 1)
            )
        )
        by_month = PartitionField(schema.find_field(source.time).field_id, 1000, MonthTransform(), MONTH)
        with suppress(TableAlreadyExistsError):
            self._catalog.create_table(
                (self._namespace, source.name),
                schema,
                # A folder of its own even beside another catalog's table, whose files would otherwise look unused.
                f"file://{self._folder / source.name}-{secrets.token_hex(4)}",
                PartitionSpec(by_month),
                properties=_TABLE_PROPERTIES | {f"featurectl.{role}": name for role, name in _roles(source).items()},
            )


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, ModuleNotFoundError, FileNotFoundError) as error:
        hint = "check the settings `catalog_url` and `warehouse`"
        raise StoreError(f"the log's catalog failed: {getattr(error, 'orig', error)}", hint) from None


def _iceberg_type(type_: Type, element_id: int) -> iceberg.IcebergType:
    if type_.kind == "vector":
        return iceberg.ListType(element_id, iceberg.FloatType(), element_required=False)
    return _TYPES[type_.kind]


def _roles(source: Source) -> dict[str, str]:
    return {"time": source.time, "id": source.id or "", "arrived": source.arrived or ""}


def _conflict(table: Table, source: Source) -> str | None:
    # Each field's doc is its declared type, which unlike Iceberg's has a vector's size.
    logged = {field.name: field.doc for field in table.schema().fields}
    for column in source.columns:
        if logged.get(column.name, str(column.type)) != str(column.type):
            return f"its column `{column.name}` cannot change from {logged[column.name]} to {column.type}"
    for role, name in _roles(source).items():
        if (was := table.properties[f"featurectl.{role}"]) != name:
            return f"its @{role} column cannot change from {was or 'none'} to {name or 'none'}"
    return None
