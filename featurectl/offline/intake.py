"""The two ways into a log: files, and events given in Python. Each call is one commit, or none."""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.plan import Plan, Source
from featurectl.errors import UNDECLARED, InputError, closest
from featurectl.kernels.columns import TIME
from featurectl.kernels.convert import Problem, Raw
from featurectl.kernels.frames import Frame, frame_of
from featurectl.offline import gate, overlap
from featurectl.offline.catalog import Logs
from featurectl.offline.duck import Duck, connect
from featurectl.offline.fields import flattened, given_columns
from featurectl.offline.log import Log
from featurectl.offline.readers import open_reader
from featurectl.offline.readers.base import BadRow, Batch, Reader
from featurectl.offline.readers.style import Style
from featurectl.offline.spelling import Spelling
from featurectl.workspace import Workspace

_WITH_FLAGS = ".flags"
_MOST_SAMPLED_FILES = 20


@dataclass
class Ingested:
    source: str
    events: int = 0
    duplicates: int = 0
    bad_rows: int = 0
    bad_rows_file: str | None = None
    already_ingested: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    online: bool = False
    """Whether lookups see the events already."""


@dataclass(frozen=True)
class FileOptions:
    time: int | None = None
    """The time of every event, for a file that has no time column."""
    skip_bad_rows: bool = False
    nulls: tuple[str, ...] = ()
    """Text that is null in any column."""
    style: Style = field(default_factory=Style)


def checked(plan: Plan, source: Source, events: Any) -> tuple[pa.Table, list[str]]:
    """The events of a push, typed, and any warnings. One bad event refuses them all."""
    what = f"the push to `{source.name}`"
    frame = flattened(frame_of(events, what, given_columns(source)), source)
    if not frame.is_sparse and not isinstance(events, Mapping):
        for column in [column for column in source.columns if column.name not in dict(source.paths)]:
            frame.require(column.name, what)
    warnings, raw = _absent_columns(plan, source, frame.names, what), declared_columns(frame, source)
    table, problems = gate.validate(source, raw, times.now())
    for row, problem in problems.items():
        raise refused(source, row, problem)
    return table, warnings


def refused(source: Source, row: int, problem: Problem) -> InputError:
    hint = "correct the event and push again: none was stored"
    return InputError(f"the push to `{source.name}`, row {row + 1}, {problem}", hint)


def push(workspace: Workspace, logs: Logs, plan: Plan, source: Source, events: Any) -> Ingested:
    table, warnings = checked(plan, source, events)
    with connect(workspace) as duck:
        staged = gate.stage(source, [table], duck.scratch / "events.parquet")
        admitted = logs.commit(source, lambda log: gate.admit(duck, log, [staged]))
    return Ingested(source.name, admitted, staged.rows - admitted, warnings=warnings)


def ingest(
    workspace: Workspace,
    logs: Logs,
    plan: Plan,
    source: Source,
    paths: Sequence[Path],
    options: FileOptions,
    progress: Callable[[int, int], None],
) -> Ingested:
    """`progress` is told the bytes read so far, and the bytes in all."""
    result = Ingested(source.name)
    readers = [open_reader(path, options.nulls, options.style) for path in paths]
    total, done = sum(reader.size for reader in readers), 0
    staged: dict[str, tuple[Path, gate.Staged]] = {}
    before = logs.open(source)
    with connect(workspace) as duck:
        bad_rows = duck.scratch / "bad-rows.jsonl"
        for reader in readers:
            digest = _digest(reader, source, options)
            if digest in staged or before.has_file(digest):
                _skip(reader.path, digest, options, before, result)
            else:
                tables = _validated(reader, plan, source, options, result, bad_rows)
                tables = _reporting(tables, reader, done, total, progress)
                first = max((file.next_number for _, file in staged.values()), default=0)
                staged[digest] = reader.path, gate.stage(source, tables, duck.scratch / f"{digest}.parquet", first)
            done += reader.size
            progress(done, total)
        if not source.id:
            result.warnings += _overlaps(duck, before, [one for one in staged.values() if one[1].rows])
        if result.bad_rows:
            kept = (
                workspace.folder("bad-rows") / f"{source.name}-{time.strftime('%Y%m%d')}-{uuid.uuid4().hex[:8]}.jsonl"
            )
            result.bad_rows_file = str(bad_rows.replace(kept))

        def admit(log: Log) -> None:
            # Another ingest of the same file may have committed while this one was reading.
            for digest in [digest for digest in staged if log.has_file(digest)]:
                _skip(staged.pop(digest)[0], digest, options, log, result)
            # A file that gave no events is not recorded, so that it can be tried again under a mended declaration.
            files = {digest: file for digest, (_, file) in staged.items() if file.rows}
            marks = [digest + mark for digest in files for mark in ("", *_flag_marks(options))]
            result.events = gate.admit(duck, log, list(files.values()), marks)
            result.duplicates = sum(file.rows for file in files.values()) - result.events

        logs.commit(source, admit)
    return result


def _overlaps(duck: Duck, log: Log, files: Sequence[tuple[Path, gate.Staged]]) -> Iterator[str]:
    for index, (path, file) in enumerate(files[:_MOST_SAMPLED_FILES]):
        if overlap.repeats_log(duck, log, file):
            earlier = "events that the log already had"
        elif index and overlap.repeats_file(duck, log, file, files[index - 1][1]):
            earlier = f"rows of {files[index - 1][0]}"
        else:
            continue
        yield (
            f"many rows of {path} equal {earlier}, and now count twice, as `{log.source.name}` has no `@id`. "
            "To start afresh, give the source a new name, and an `@id` if a column tells its events apart"
        )


def _digest(reader: Reader, source: Source, options: FileOptions) -> str:
    """Another sheet is another table, and another `--time` is another snapshot of one.

    The other flags are left out: under them the same events would be read again, and would count twice.
    """
    with reader.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(f"{options.time}{reader.part(_required(source, options))}".encode())
    return digest.hexdigest()[:32]


def _flag_marks(options: FileOptions) -> tuple[str, ...]:
    """Recorded after a file's digest: that it was read with flags, and with which."""
    flags = {**asdict(options.style), "sheet": None, "nulls": sorted(set(options.nulls))}
    told = json.dumps({name: value for name, value in flags.items() if value}, default=str, sort_keys=True)
    return () if told == "{}" else (_WITH_FLAGS, "." + hashlib.sha256(told.encode()).hexdigest()[:8])


def _skip(path: Path, digest: str, options: FileOptions, log: Log, result: Ingested) -> None:
    result.already_ingested.append(str(path))
    marks = _flag_marks(options)
    if log.has_file(digest) and (not log.has_file(digest + marks[-1]) if marks else log.has_file(digest + _WITH_FLAGS)):
        result.warnings.append(
            f"{path} was ingested with other flags, and its events stay as they were read then. "
            "To read it anew, give the source a new name"
        )


def _required(source: Source, options: FileOptions) -> list[str]:
    """The columns that a header must have."""
    optional = [*dict(source.paths), *[source.time] * (options.time is not None)]
    return [column.name for column in source.columns if column.name not in optional]


def _reporting(
    tables: Iterator[pa.Table], reader: Reader, done: int, total: int, progress: Callable[[int, int], None]
) -> Iterator[pa.Table]:
    for table in tables:
        progress(done + reader.position, total)
        yield table


def _validated(
    reader: Reader, plan: Plan, source: Source, options: FileOptions, result: Ingested, bad_rows: Path
) -> Iterator[pa.Table]:
    """A file's good events. With `skip_bad_rows`, the others are added to the file `bad_rows`."""
    wanted, seen = [column.name for column in given_columns(source)], dict[str, None]()
    hints = {source.time: "; if the file has no times, give one with `--time`"}

    def batches() -> Iterator[tuple[Batch, dict[str, Raw]]]:
        for batch in reader.batches(wanted, _required(source, options), hints):
            frame = flattened(batch.frame, source)
            seen.update(dict.fromkeys(frame.names))
            raw = declared_columns(frame, source)
            if options.time is not None:
                if source.time in frame.names:
                    raise InputError(f"{reader.path} has its own times, in `{source.time}`", "leave out `--time`")
                raw[source.time] = pa.repeat(pa.scalar(options.time, TIME), batch.frame.rows)
            yield batch, raw

    spelling = Spelling(reader, source.columns, batches)
    first_bad, good = None, 0
    for batch, raw in batches():
        table, problems = gate.validate(source, raw, times.now(), spelling.convert)
        if bad := batch.locate(problems):
            if not options.skip_bad_rows:
                if options.time is None and source.time not in seen:
                    _absent_columns(plan, source, list(seen), str(reader.path))
                hint = "correct it, or pass `--skip-bad-rows` to set such rows aside. Nothing was ingested"
                raise InputError(str(bad[0]), hint)
            _set_aside(bad, bad_rows)
            result.bad_rows += len(bad)
            first_bad = first_bad or bad[0]
        good += table.num_rows
        yield table
    if first_bad and not good:
        hint = "check the source's columns and the flags against the file. Nothing was ingested"
        raise InputError(f"every row of {reader.path} is bad. The first: {first_bad}", hint)
    given = [*seen, *[source.time] * (options.time is not None)]
    result.warnings += [*reader.warnings, *(_absent_columns(plan, source, given, str(reader.path)) if seen else [])]


def declared_columns(frame: Frame, source: Source) -> dict[str, Raw]:
    return {c.name: frame.column(c.name) if c.name in frame.names else pa.nulls(frame.rows) for c in source.columns}


def _absent_columns(plan: Plan, source: Source, given: Sequence[Any], what: str) -> list[str]:
    """Records may leave a column out, which gets a warning if all do.

    It is taken for a slip if they have a column very like it, or if they have no key at all but an unknown column.
    """
    declared = [column.name for column in source.columns]
    keys = {key.column for view in plan.views if view.source == source.name for key in view.keys}
    strangers = [str(name) for name in given if name not in declared]
    absent = [name for name in declared if given and name not in given]
    paths = dict(source.paths)
    for name in [name for name in absent if name not in paths]:
        if match := closest(name, strangers, cutoff=0 if keys <= set(absent) and name in keys else 0.8):
            hint = f"rename `{match}` to `{name}`; if they differ, give `{name}` as null"
            raise InputError(f"{what} has no column `{name}`, but has `{match}`", hint)
    read = {column.name for column in given_columns(source)}
    unread = ", ".join([f"`{name:.60}`" for name in strangers if name not in read][:5])
    slip = f". {UNDECLARED}: {unread}" * bool(unread)
    return [
        f"{what} has nothing at `{paths[name]}`, so `{name}` is null"
        if name in paths
        else f"{what} has no `{name}`, so it is null{slip}"
        for name in absent
    ]


def _set_aside(rows: list[BadRow], path: Path) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            record = {"file": row.file, row.unit: row.number, **asdict(row.problem), "text": row.text}
            file.write(json.dumps(record, default=str, ensure_ascii=False) + "\n")
