"""Remembers the events that a correction has removed from a synced source, whose origin may still have them.

`sync` reads old rows again, and adds those that the log lacks. So that an erased or replaced event does not come back
that way, a 64-bit hash of it is kept in the log's folder. It is written before the correction's commit. If that commit
is never made, the log still has the event, and the hash changes nothing.
"""

import json
import secrets
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from featurectl.compiler.plan import Source
from featurectl.compiler.types import TIMESTAMP
from featurectl.eventlog import twins
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.eventlog.manifests import LogFile
from featurectl.eventlog.reader import Range
from featurectl.eventlog.staging import scan_logged, staged_names
from featurectl.platform.errors import newer_format

FORMAT = 1
_ABOUT = b"featurectl"
"""The key of a file's metadata that has its format, and the columns that were hashed."""
_SUFFIX = ".parquet"


def remember(duck: Duck, log: Log, removed: Sequence[LogFile]) -> None:
    """Keeps the hashes of the events in these files, if the source is synced. Call it before they are removed."""
    if not log.source.origin.is_synced or not removed:
        return
    # An event is null in a column that was declared after it had been logged, where its row is not.
    names = [name for name in twins.compared(log.source) if not log.has_gained(name)]
    events = scan_logged(duck, log.only(removed), names, Range())
    hashes = duck.fetch(f"SELECT DISTINCT {_hash_sql(log.source, names)} AS hash FROM {events}")
    about = json.dumps({"format": FORMAT, "columns": names})
    content = pa.BufferOutputStream()
    pq.write_table(hashes.replace_schema_metadata({_ABOUT: about}), content)
    log.storage.write(f"{_folder(log)}/{secrets.token_hex(8)}{_SUFFIX}", content.getvalue().to_pybytes())


def was_removed_sql(duck: Duck, log: Log) -> str | None:
    """Returns the SQL test that a staged event equals one that has been removed, or None if none has."""
    declared = {column.name for column in log.source.columns}
    by_columns: dict[tuple[str, ...], list[pa.Table]] = {}
    for path in log.storage.walk(_folder(log)):
        try:
            hashes = pq.read_table(pa.BufferReader(log.storage.read(path)))
        except pa.ArrowInvalid:  # It is being written, or its writer died. Either way nothing has been removed yet.
            continue
        about = json.loads(hashes.schema.metadata[_ABOUT])
        if about["format"] != FORMAT:
            raise newer_format(path, about["format"])
        if declared.issuperset(about["columns"]):
            by_columns.setdefault(tuple(about["columns"]), []).append(hashes)
    tests = []
    for index, (names, tables) in enumerate(by_columns.items()):
        removed = duck.table(f"removed_{index}", {"hash": pa.concat_tables(tables)["hash"]})
        tests.append(f"{_hash_sql(log.source, names)} IN (FROM {removed})")
    return " OR ".join(tests) or None


def _folder(log: Log) -> str:
    return f"{log.folder}/removed"


def _hash_sql(source: Source, names: Sequence[str]) -> str:
    """Returns the SQL for a hash of a staged event. DuckDB's own `hash` may change from one release to the next."""
    columns = staged_names(source)
    is_time = {column.name for column in source.columns if column.type == TIMESTAMP}
    values = (f"epoch_us({columns[name]})" if name in is_time else columns[name] for name in names)
    texts = ", ".join(f"coalesce(md5({value}::VARCHAR), '')" for value in values)
    return f"md5_number_lower(concat_ws(',', {texts}))"
