"""`featurectl erase`."""

import sys
from typing import Annotated

import typer

from featurectl.cli.opening import open_store
from featurectl.cli.options import Json, request_of
from featurectl.cli.output import announce_build, counted, print_json


def erase(
    entity: str,
    pairs: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Each of the entity's keys.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even at a terminal.")] = False,
    as_json: Json = False,
) -> None:
    """Remove one entity's events for good, and correct every feature that was made from them."""
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Erase {entity} {' '.join(pairs)}? This cannot be undone.", abort=True, err=True)
    with open_store() as store:
        result = store.erase(entity, request_of(pairs), on_build=announce_build)
    if as_json:
        print_json(result)
        return
    erased = [f"{counted(events, 'event')} of {source}" for source, events in result.events.items()]
    erased.append(counted(result.logged_rows, "logged request"))
    print(f"Erased {', '.join(erased)}.")
    if result.rebuilt:
        print(f"Rebuilt {', '.join(result.rebuilt)}.")
    print("What may remain:", *result.remains, sep="\n  ")
