"""One version of a Delta table, and the commits that led to it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.exceptions import TableNotFoundError

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.formats.frames import frame_of
from featurectl.platform.errors import InputError
from featurectl.platform.storage import s3_options
from featurectl.platform.workspace import Workspace
from featurectl.sync.columns import columns_to_read
from featurectl.sync.options import SourceOptions
from featurectl.sync.origin import Rows
from featurectl.sync.places import located

_BUCKET_OPTIONS = {
    "s3.endpoint": "aws_endpoint_url",
    "s3.region": "aws_region",
    "s3.access-key-id": "aws_access_key_id",
    "s3.secret-access-key": "aws_secret_access_key",
    "s3.session-token": "aws_session_token",
}
"""What deltalake calls the options that PyIceberg has."""


class Commit(NamedTuple):
    """What one version did to the table's rows. Moving them between files, as OPTIMIZE does, is nothing."""

    added: list[Mapping[str, Any]]
    """The `add` action of each file of new rows."""
    removes_rows: bool
    operation: str
    time: int | None
    past_files: list[Mapping[str, Any]]
    """The actions of the files that only the past needs, and VACUUM deletes: those it removed, and its feed's."""
    alters_table: bool
    """Whether it sets the table's columns or properties."""


class Table:
    """A source's table. Its methods raise deltalake's and Arrow's own errors."""

    def __init__(self, workspace: Workspace, source: Source, version: int | None = None) -> None:
        """Opens that version, or the latest."""
        self._workspace = workspace
        self._source = source
        self._storage, self._folder = located(workspace, source, source.origin.address)
        options = None if self._storage.is_local else _storage_options(SourceOptions(workspace.settings, source))
        try:
            self.delta = DeltaTable(self._folder, version, options)
        except TableNotFoundError:
            hint = "name the folder that has `_delta_log` in it. A relative path counts from the project's folder"
            raise InputError(f"there is no Delta table at {self._folder}", hint) from None
        metadata = self.delta.metadata()
        self.id = str(metadata.id)
        self.version = self.delta.version()
        self.has_feed = metadata.configuration.get("delta.enableChangeDataFeed", "").lower() == "true"
        self.maps_columns = metadata.configuration.get("delta.columnMapping.mode", "none").lower() != "none"
        """Whether its files know the columns by other names."""

    @property
    def columns(self) -> dict[str, str]:
        """The table's own name for each column that the source needs. It raises an InputError if one is missing."""
        return columns_to_read(self._source, [field.name for field in self.delta.schema().fields])

    @property
    def key_names(self) -> set[str]:
        """Those of `columns` that hold the `@key`."""
        source = self._source
        parents = (path.partition(".")[0] for name, path in source.paths if name in source.key)
        return {*source.key, *parents} & self.columns.keys()

    def at(self, version: int) -> "Table":
        """Opens another version."""
        return Table(self._workspace, self._source, version)

    def is_shaped_like(self, other: "Table") -> bool:
        """Returns whether it has the other's partitions, and with the same types those columns that are read."""
        mine, theirs = ({field.name: field.type for field in one.delta.schema().fields} for one in (self, other))
        has_columns = all(own in mine and mine[own] == theirs[own] for own in other.columns.values())
        return has_columns and self.delta.metadata().partition_columns == other.delta.metadata().partition_columns

    def keys(self) -> pa.RecordBatchReader:
        """Returns a stream of the columns that hold the `@key`."""
        return pa.RecordBatchReader.from_stream(self.delta.scan([self.columns[name] for name in self.key_names]))

    def rows(self) -> Iterator[Rows]:
        """Yields all of the rows."""
        columns = self.columns
        for batch in pa.RecordBatchReader.from_stream(self.delta.scan(list(columns.values()))):
            yield Rows(frame_of(pa.table({name: batch[own] for name, own in columns.items()}), "the table"))

    def commit(self, version: int) -> Commit | None:
        """Returns what a version did, or None if the table's log no longer goes back to it."""
        lines = self._storage.read(f"{self._folder}/_delta_log/{version:020d}.json").splitlines()
        if not lines:
            return None
        actions = [json.loads(line) for line in lines if line.strip()]
        about: Mapping[str, Any] = next((action["commitInfo"] for action in actions if action.get("commitInfo")), {})
        millis = about.get("inCommitTimestamp") or about.get("timestamp")
        return Commit(
            [action["add"] for action in actions if (action.get("add") or {}).get("dataChange")],
            any((action.get("remove") or {}).get("dataChange") for action in actions),
            about.get("operation", "a write"),
            min(millis * 1_000, times.now()) if millis else None,
            [action[kind] for action in actions for kind in ("remove", "cdc") if action.get(kind)],
            any(action.get("metaData") for action in actions),
        )

    def has_file(self, added: Mapping[str, Any]) -> bool:
        """Returns whether an action's file is in the table's folder. VACUUM deletes it once it has been replaced."""
        return "://" not in added["path"] and self._storage.size(self._path(added)) is not None

    def rows_of(self, added: Mapping[str, Any]) -> Iterator[Rows]:
        """Yields the rows of an added file. It lacks the partition's columns, and any that the table has gained."""
        columns = self.columns
        partition = added.get("partitionValues") or {}
        with self._storage.open(self._path(added)) as file:
            parquet = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
            stored = [own for own in columns.values() if own in parquet.schema_arrow.names]
            for batch in parquet.iter_batches(columns=stored):
                values = {
                    name: batch[own] if own in stored else pa.repeat(partition.get(own) or None, len(batch))
                    for name, own in columns.items()
                }
                yield Rows(frame_of(pa.table(values), "the table"))

    def _path(self, added: Mapping[str, Any]) -> str:
        return f"{self._folder}/{unquote(added['path'])}"


def _storage_options(source_options: SourceOptions) -> dict[str, str]:
    given = s3_options(source_options.bucket())
    options = {own: given[name] for name, own in _BUCKET_OPTIONS.items() if name in given}
    if given.get("s3.endpoint", "").startswith("http://"):
        options["aws_allow_http"] = "true"
    return options
