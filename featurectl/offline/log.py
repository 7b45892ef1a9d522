"""A source's log: an Iceberg table of every event that has passed the gate."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.exceptions import CommitFailedException, ValidationException
from pyiceberg.manifest import DataFile
from pyiceberg.table import Table

from featurectl.compiler.plan import Source
from featurectl.errors import ConflictError
from featurectl.kernels.columns import raw_values, whole
from featurectl.offline.manifests import BoundedFile, data_files
from featurectl.offline.warehouse import WarehouseIO

POSITION = "__position"
"""The event's place in the log's order. It grows with each event, and may skip numbers."""
ARRIVED = "__arrived"
MONTH = "__month"
_END = "featurectl.end"
_FILE = "featurectl.file."
_FILE_BYTES = 256 << 20
_ROW_GROUP_ROWS = 250_000
_KEPT_SNAPSHOTS = 10


@dataclass(frozen=True)
class Range:
    """Events with `since <= time < until`, from `position` in the log on. None is no bound."""

    since: int | None = None
    until: int | None = None
    position: int | None = None

    def conditions(self, time: str) -> list[tuple[str, str, int]]:
        bounds = [(time, ">=", self.since), (time, "<", self.until), (POSITION, ">=", self.position)]
        return [(column, operator, bound) for column, operator, bound in bounds if bound is not None]


class Log:
    """The log as it stood when it was opened. Later commits do not show."""

    def __init__(self, table: Table, source: Source) -> None:
        self._table = table
        self._io = cast(WarehouseIO, table.io)
        self.source = source
        self.id = str(table.metadata.table_uuid)
        self.end = int(table.properties.get(_END, 0))
        """The position that the next event will get."""
        self.field_ids = {field.name: field.field_id for field in table.schema().fields}

    @property
    def events(self) -> int:
        snapshot = self._table.current_snapshot()
        return int(snapshot.summary["total-records"] or 0) if snapshot and snapshot.summary else 0

    def has_file(self, digest: str) -> bool:
        return _FILE + digest in self._table.properties

    def files(self, within: Range) -> list[BoundedFile]:
        """The data files that may hold such events, oldest first."""
        snapshot = self._table.current_snapshot()
        files = [
            file
            for manifest in (snapshot.manifests(self._io) if snapshot else [])
            for file in data_files(self._io, manifest)
        ]
        for column, operator, bound in within.conditions(self.source.time):
            field = self.field_ids[column]
            files = [file for file in files if file.may_hold(field, operator, bound)]
        return sorted(files, key=lambda file: file.least(self.field_ids[self.source.time]))

    def path(self, file: BoundedFile) -> str:
        return str(self._io.path(file.location))

    def append(self, events: Iterable[pa.Table], end: int, digests: Iterable[str]) -> int:
        """Commits events, sorted by time, and the digests of their files, all or nothing. Returns how many events."""
        files = list(self._write(events))
        properties = {_FILE + digest: "" for digest in digests} | ({_END: str(end)} if files else {})
        if not properties:
            return 0
        try:
            with self._table.transaction() as transaction:
                transaction.set_properties(properties)
                if files:
                    with transaction.update_snapshot().merge_append() as snapshot:
                        for file in files:
                            snapshot.append_data_file(file)
        except (CommitFailedException, ValidationException):
            for file in files:
                self._io.delete(file.file_path)
            raise ConflictError(f"another writer kept changing the log of `{self.source.name}`", "try again") from None
        self._forget_old_snapshots()
        return sum(file.record_count for file in files)

    def _forget_old_snapshots(self) -> None:
        """Each snapshot on record slows every later commit. No file is deleted, so open readers are unaffected."""
        tagged = {ref.snapshot_id for ref in self._table.metadata.refs.values()}
        old = [s.snapshot_id for s in self._table.snapshots()[:-_KEPT_SNAPSHOTS] if s.snapshot_id not in tagged]
        if len(old) >= _KEPT_SNAPSHOTS:
            with suppress(CommitFailedException, ValueError):  # Another writer is doing the same.
                self._table.maintenance.expire_snapshots().by_ids(old).commit()

    def _write(self, events: Iterable[pa.Table]) -> Iterator[DataFile]:
        from pyiceberg.io.pyarrow import parquet_file_to_data_file, schema_to_pyarrow

        schema = schema_to_pyarrow(self._table.schema())
        counters = [self.source.time, POSITION]
        pieces = self._by_month(events)
        piece = next(pieces, None)
        while piece:
            month = piece[0]
            folder = self._io.path(f"{self._table.location()}/data/{MONTH}={month}")
            location, size = f"file://{folder}/{uuid.uuid4()}.parquet", 0
            present = pa.schema(field for field in schema if field.name in piece[1].column_names)
            with (
                self._io.new_output(location).create() as sink,
                pq.ParquetWriter(
                    sink,
                    present,
                    compression="snappy",
                    use_dictionary=[name for name in present.names if name not in counters],
                    column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
                    store_schema=False,
                ) as writer,
            ):
                while piece and piece[0] == month and size < _FILE_BYTES:
                    writer.write_table(piece[1].select(present.names).cast(present), _ROW_GROUP_ROWS)
                    size += piece[1].nbytes
                    piece = next(pieces, None)
            yield parquet_file_to_data_file(self._io, self._table.metadata, location)

    def _by_month(self, events: Iterable[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        for table in events:
            times = raw_values(whole(table[self.source.time]), np.int64).view("datetime64[us]")
            start = 0
            while start < len(times):
                month = times[start].astype("datetime64[M]")
                stop = int(np.searchsorted(times, (month + 1).astype("datetime64[us]")))
                yield str(month), table.slice(start, stop - start)
                start = stop
