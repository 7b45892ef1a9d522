"""Parquet."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurectl.errors import InputError
from featurectl.kernels.convert import Problem, python_values
from featurectl.kernels.frames import frame_of
from featurectl.offline.readers.base import BATCH_BYTES, BadRow, Batch, Reader
from featurectl.offline.readers.streams import open_seekable


class ParquetReader(Reader):
    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        try:
            with (
                open_seekable(self.path) as data,
                pq.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us") as file,
            ):
                schema, rows = file.schema_arrow, file.metadata.num_rows
                columns = self._match(schema.names, wanted, required, hints)
                read = [schema.names[index] for index in columns]
                size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
                start = 0
                for batch in file.iter_batches(max(1, min(250_000, BATCH_BYTES * rows // max(size, 1))), columns=read):
                    self.position = self.size * start // rows
                    yield self._batch(batch.select(read).rename_columns(list(columns.values())), start)
                    start += batch.num_rows
                if not start:
                    yield self._batch(schema.empty_table().select(read).rename_columns(list(columns.values())), 0)
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path} cannot be read: {error}", "check that it is a complete Parquet file"
            ) from None

    def _batch(self, data: pa.RecordBatch | pa.Table, start: int) -> Batch:
        for index, column in enumerate(data.columns if self.nulls else ()):
            if column.type in (pa.string(), pa.large_string()):
                is_null = pc.is_in(column, pa.array(self.nulls, column.type))
                data = data.set_column(index, data.schema.names[index], pc.if_else(is_null, None, column))
        return Batch(frame_of(data, str(self.path)), partial(self._locate, data, start))

    def _locate(self, data: pa.RecordBatch, start: int, problems: dict[int, Problem]) -> list[BadRow]:
        if not problems:
            return []
        values = zip(*(python_values(column) for column in data.take(list(problems)).columns), strict=True)
        return [
            self._bad_record("row", start + row + 1, problem, dict(zip(data.schema.names, record, strict=True)))
            for (row, problem), record in zip(problems.items(), values, strict=True)
        ]
