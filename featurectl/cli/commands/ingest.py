"""`featurectl ingest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from featurectl.cli.opening import open_store
from featurectl.cli.options import Json, Nulls
from featurectl.cli.output import counted, note, note_warnings, noting_interrupts, print_json, silencing_warnings
from featurectl.cli.progress import progress_bar
from featurectl.cli.styles import with_style
from featurectl.platform.errors import InputError, shown


@with_style
def ingest(
    source: Annotated[str, typer.Argument(help="A source of the applied plan.")],
    files: Annotated[
        list[Path],
        typer.Argument(
            help="CSV, Parquet, JSON or xlsx: files, folders of them, or - for standard input.", readable=False
        ),
    ],
    time: Annotated[str | None, typer.Option(metavar="T", help="The time of all events, if the file has none.")] = None,
    snapshot: Annotated[
        bool, typer.Option("--snapshot", help="The files are the whole table at --time: other rows are deleted.")
    ] = False,
    replace: Annotated[
        str | None, typer.Option(metavar="FROM..TO", help="Also remove the events with FROM <= time < TO.")
    ] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Set bad rows aside and go on.")] = False,
    allow_repeats: Annotated[
        bool, typer.Option("--allow-repeats", help="Count rows that equal earlier events, and have no @id, again.")
    ] = False,
    nulls: Nulls = None,
    as_json: Json = False,
    **style: Any,
) -> None:
    """Append files to a source's log, all or nothing."""
    with progress_bar(f"ingesting {source}") as progress, noting_interrupts(), silencing_warnings():
        result = open_store().ingest(
            source,
            files,
            time=time,
            snapshot=snapshot,
            replace=None if replace is None else _span_of(replace),
            skip_bad_rows=skip_bad_rows,
            allow_repeats=allow_repeats,
            nulls=nulls or (),
            on_progress=progress,
            **style,
        )
    note_warnings(result.warnings)
    if as_json:
        print_json(result)
        return
    for path in result.already_ingested:
        print(f"{path} was already ingested, and is skipped.")
    dropped = f", and dropped {counted(result.duplicates, 'duplicate')}" if result.duplicates else ""
    if snapshot and result.duplicates:
        dropped = f", and found {counted(result.duplicates, 'row')} unchanged"
    print(f"Ingested {counted(result.events, 'event')} into {source}{dropped}.")
    if replace:
        print(f"Removed {counted(result.removed, 'event')} of {replace}.")
    if result.bad_rows:
        print(f"Skipped {counted(result.bad_rows, 'bad row')}, kept in {result.bad_rows_file}")
    if result.events and not result.online:
        note("Run `featurectl materialize` to put them online.")


def _span_of(text: str) -> tuple[str, str]:
    since, _, until = (part.strip() for part in text.partition(".."))
    if not since or not until:
        raise InputError(f"`--replace` is {shown(text)}", "give two times as FROM..TO, such as 2024-03-05..2024-03-06")
    return since, until
