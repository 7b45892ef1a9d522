"""Finds, creates and widens the logs of a project's sources."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pyiceberg.catalog.sql import IcebergTables, SqlCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError, TableAlreadyExistsError
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.table import Table
from pyiceberg.transforms import MonthTransform
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from featurectl.compiler.plan import Source
from featurectl.errors import ConflictError, InputError, StoreError, newer_format
from featurectl.offline import schemas
from featurectl.offline.datafiles import MONTH
from featurectl.offline.log import POSITION, Log, contended
from featurectl.offline.warehouse import FOLDER_PROPERTY, WarehouseIO
from featurectl.settings import sqlite_path
from featurectl.sqlite import identity
from featurectl.workspace import Workspace

FORMAT = "1"
_ATTEMPTS = 20
_Result = TypeVar("_Result")
_FORMAT = "featurectl.format"
_TABLE_PROPERTIES = {
    _FORMAT: FORMAT,
    # A commit that lost a race has stale positions, and may hold duplicates: the gate redoes it, not PyIceberg.
    "commit.retry.num-retries": "0",
    "commit.manifest-merge.enabled": "true",
    "commit.manifest.min-count-to-merge": "30",
    "write.metadata.metrics.default": "counts",
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "20",
}


class Logs:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._namespace = workspace.settings.project
        self._folder = workspace.warehouse / f"{self._namespace}.db"
        self._connected: tuple[object, SqlCatalog] | None = None

    def open(self, source: Source) -> Log:
        return self._opened(self._checked(source), source)

    def open_past(self, source: Source) -> Log:
        """Under an earlier plan's declaration. A column that has been widened since reads as null in its floats."""
        return self._opened(self._load(source), source)

    def _opened(self, table: Table | None, source: Source) -> Log:
        if table is None:
            hint = "check the setting `catalog_url`, or run `featurectl apply` to start an empty log"
            raise StoreError(f"the catalog has no log for source `{source.name}`", hint)
        return Log(table, source)

    def revision(self, source: Source) -> str | None:
        """Changes with every commit. Much quicker than opening the log."""
        rows = IcebergTables
        query = select(rows.metadata_location).where(
            rows.table_namespace == self._namespace, rows.table_name == source.name
        )
        with _failures(), self._catalog.engine.connect() as connection:
            return connection.scalar(query)

    def commit(self, source: Source, change: Callable[[Log], _Result]) -> _Result:
        """Makes a change to the log as it is now, and again from the start if another writer gets in first."""
        with self._workspace.lock(f"log-{source.name}"):
            for attempt in range(1, _ATTEMPTS):
                with suppress(ConflictError):
                    return change(self._writable(source))
                time.sleep(0.02 * attempt)
            return change(self._writable(source))

    def rewriting(self, source: Source) -> FileLock:
        """For whoever replaces files, which it reads and writes before it commits."""
        return self._workspace.lock(f"files-{source.name}")

    def check(self, source: Source) -> None:
        """Refuses a declaration under which the events already in the log would be misread."""
        if source.table:
            hint = "leave out `from iceberg`, and load the table's Parquet files with `featurectl ingest`"
            raise InputError(f"source `{source.name}`: reading an Iceberg table in place is not supported", hint)
        self._checked(source)

    def prepare(self, source: Source) -> None:
        """Makes the log ready for this declaration. It alters nothing that holds data, so older plans still read it."""
        self.check(source)
        with self._workspace.lock(f"log-{source.name}"):
            if self._load(source) is None:
                self._create(source)
            self._writable(source)

    def close(self) -> None:
        if self._connected:
            self._connected[1].close()

    def _writable(self, source: Source) -> Log:
        """Every writer adapts the table, because an apply that never switched may have left it fit for another plan."""
        table = self._checked(source)
        if table is None:
            return self.open(source)
        self._claim(Log(table, source).folder)
        if table.properties["featurectl.time"] != source.time:  # It is empty, and partitioned by another column.
            self._catalog.drop_table(table.name())
            self._create(source)
            return self.open(source)
        try:
            schemas.adapt(table, source)
        except CommitFailedException:
            raise contended(source) from None
        return Log(table, source)

    def _claim(self, folder: Path) -> None:
        """A copied project has its own catalog. If both wrote to one folder, each would delete the other's files."""
        catalog = sqlite_path(self._workspace.settings.catalog_url, self._workspace.root)
        if catalog is None:
            return
        note, ours = folder / "catalog.txt", os.path.relpath(catalog.resolve(), folder.resolve())
        owner = note.read_text(encoding="utf-8") if note.exists() else ""
        if not owner:
            note.write_text(ours, encoding="utf-8")
        elif owner != ours:
            raise StoreError(
                f"the log in {folder} belongs to another catalog, {(folder / owner).resolve()}",
                f"give a copied project its own copy of the warehouse. Once nothing else writes here, delete {note}",
            )

    def _checked(self, source: Source) -> Table | None:
        table = self._load(source)
        if table and (conflict := schemas.conflict(table, source)):
            raise InputError(
                f"source `{source.name}` already has events, and {conflict}",
                "undo that change; or give the source a new name, and ingest its events again",
            )
        return table

    @property
    def _catalog(self) -> SqlCatalog:
        workspace = self._workspace
        file = sqlite_path(workspace.settings.catalog_url, workspace.root)
        if self._connected is None or self._connected[0] != (file and identity(file)):
            self.close()
            properties = {
                "uri": workspace.database_url(workspace.settings.catalog_url),
                "py-io-impl": f"{WarehouseIO.__module__}.{WarehouseIO.__name__}",
                FOLDER_PROPERTY: str(self._folder),
            }
            with workspace.lock("catalog"):
                catalog = SqlCatalog("featurectl", **properties)
                catalog.create_namespace_if_not_exists(self._namespace)
            self._connected = file and identity(file), catalog
        return self._connected[1]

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
        schema = schemas.schema_of(source)
        by_month = PartitionField(schema.find_field(source.time).field_id, 1000, MonthTransform(), MONTH)
        bounded = {f"write.metadata.metrics.column.{name}": "full" for name in (source.time, POSITION)}
        with suppress(TableAlreadyExistsError):
            self._catalog.create_table(
                (self._namespace, source.name),
                schema,
                # A folder of its own even beside another catalog's table, whose files would otherwise look unused.
                f"file://{self._folder / source.name}-{secrets.token_hex(4)}",
                PartitionSpec(by_month),
                properties=_TABLE_PROPERTIES | schemas.roles_of(source) | bounded,
            )


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, ModuleNotFoundError) as error:
        hint = "check the settings `catalog_url` and `warehouse`"
        raise StoreError(f"the log's catalog failed: {getattr(error, 'orig', error)}", hint) from None
