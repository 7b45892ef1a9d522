"""`featurectl loads` and `featurectl revert`."""

from typing import TYPE_CHECKING, Annotated

import typer

from featurectl.cli.asking import require_consent
from featurectl.cli.opening import open_store
from featurectl.cli.options import Json
from featurectl.cli.output import (
    announce_build,
    counted,
    note_warnings,
    noting_interrupts,
    plain,
    print_json,
    print_table,
    silencing_warnings,
)

if TYPE_CHECKING:
    from featurectl.eventlog.loads import Load

_Source = Annotated[str, typer.Argument(help="A source of the applied plan.")]


def loads(source: _Source, as_json: Json = False) -> None:
    """List a source's ingests, oldest first."""
    found = open_store().loads(source)
    if as_json:
        print_json({"loads": found})
    elif found:
        print_table([("id", "time", "events", "files"), *map(_load_row, found)])
    else:
        print(f"{source} has no loads.")


def revert(
    source: _Source,
    load: Annotated[str, typer.Argument(metavar="ID", help="The load, as `loads` lists it.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Take an ingest back, in training sets and in lookups."""
    store = open_store()
    reversal = store.plan_revert(source, load)
    note_warnings(reversal.warnings)
    if not yes:
        found = reversal.load
        back = f", and put back the {counted(reversal.replaced, 'event')} that it replaced" if reversal.replaced else ""
        require_consent(
            f"take back load {found.id} of {source}, {counted(found.events, 'event')} of {_files(found)}{back}"
        )
    with noting_interrupts(), silencing_warnings():
        result = store.revert(source, load, on_build=announce_build)
    note_warnings([warning for warning in result.warnings if warning not in reversal.warnings])  # While it was asking.
    if as_json:
        print_json(result)
        return
    back = f", and put back {result.restored:,} that it had replaced" if result.restored else ""
    print(f"Reverted load {result.id} of {source}: removed {counted(result.events, 'event')}{back}.")


def _load_row(load: "Load") -> tuple[object, ...]:
    files = _files(load)
    if load.snapshot:
        files += f" --snapshot --time {plain(load.snapshot)}"
    if load.replace:
        files += f" --replace {'..'.join(map(plain, load.replace))}"
    time = plain(load.time.replace(microsecond=0)) if load.time else "-"
    return load.id, time, f"{load.events:,}", files


def _files(load: "Load") -> str:
    if len(load.files) <= 3:
        return ", ".join(load.files)
    return f"{load.files[0]} and {len(load.files) - 1:,} more files"
