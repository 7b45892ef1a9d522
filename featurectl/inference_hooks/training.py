"""Reads the columns of a training set, from any kind of frame or from a file."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.compiler.plan import Column
from featurectl.errors import InputError
from featurectl.kernels.columns import whole
from featurectl.kernels.convert import Problem, convert, convert_strictly
from featurectl.kernels.frames import frame_of

_TRAINING = "the training set"


def typed_columns(training: Any, columns: Sequence[Column]) -> tuple[dict[str, pa.Array], int]:
    """Each with its declared type, and the number of rows."""
    training = _read(Path(training), columns) if isinstance(training, str | os.PathLike) else training
    frame = frame_of(training, _TRAINING, columns)

    def place(row: int) -> str:
        return f"{_TRAINING}, row {row + 1}"

    return {
        c.name: convert_strictly(c.name, frame.require(c.name, _TRAINING), c.type, place) for c in columns
    }, frame.rows


def _read(path: Path, columns: Sequence[Column]) -> pa.Table:
    from featurectl.offline.readers import open_reader

    names, tables = [column.name for column in columns], []
    for batch in open_reader(path).batches(names, names):
        arrays, problems = {}, dict[int, Problem]()
        for column in columns:
            arrays[column.name], found = convert(column.name, batch.frame.require(column.name, str(path)), column.type)
            problems |= found
        for bad in batch.locate(problems):
            raise InputError(str(bad), "give the training set that `featurectl join` wrote")
        tables.append(pa.table({key: whole(array) for key, array in arrays.items()}))
    return pa.concat_tables(tables)


def joined_as(training: Any) -> dict[str, str]:
    """The hashes that the join has left on it. Only Arrow, pandas and Parquet can carry them."""
    from featurectl.offline.training import STAMP

    if isinstance(training, str | os.PathLike):
        with suppress(pa.ArrowException, OSError):
            training = pq.read_schema(training).empty_table()
    metadata = training.schema.metadata if isinstance(training, pa.Table | pa.RecordBatch) else None
    return dict(json.loads((metadata or {}).get(STAMP.encode()) or getattr(training, "attrs", {}).get(STAMP, "{}")))
