"""Parquet."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.errors import InputError
from featurectl.kernels.convert import Problem, python_values
from featurectl.kernels.frames import frame_of
from featurectl.offline.readers.base import BATCH_BYTES, BadRow, Batch, Reader
from featurectl.offline.readers.streams import open_stream
from featurectl.offline.writers import json_value


class ParquetReader(Reader):
    def batches(
        self, wanted: Sequence[str] | None, required: Sequence[str], hints: Mapping[str, str] | None = None
    ) -> Iterator[Batch]:
        try:
            with ExitStack() as stack:
                file = stack.enter_context(
                    pq.ParquetFile(
                        self._seekable(stack), buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
                    )
                )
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

    def _seekable(self, stack: ExitStack) -> Any:
        """Parquet is read from its end, so a file that is compressed as a whole is unpacked first."""
        with open_stream(self.path) as stream:
            if stream.data.raw is stream.file:
                return stack.enter_context(pa.OSFile(str(self.path)))
            unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream.data, unpacked)
            return unpacked

    def _batch(self, data: pa.RecordBatch | pa.Table, start: int) -> Batch:
        return Batch(frame_of(data, str(self.path)), partial(self._locate, data, start))

    def _locate(self, data: pa.RecordBatch, start: int, problems: dict[int, Problem]) -> list[BadRow]:
        if not problems:
            return []
        values = zip(*(python_values(column) for column in data.take(list(problems)).columns), strict=True)
        texts = (json.dumps(dict(zip(data.schema.names, row, strict=True)), default=json_value) for row in values)
        return [
            BadRow(str(self.path), "row", start + row + 1, problem, text)
            for (row, problem), text in zip(problems.items(), texts, strict=True)
        ]
