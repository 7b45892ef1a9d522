"""`featurectl delete-log`.

Imports inside functions keep the other commands quick to start.
"""

from typing import Annotated

import typer

from featurectl.cli.asking import require_consent
from featurectl.cli.opening import open_project
from featurectl.cli.options import Json
from featurectl.cli.output import counted, note_warnings, print_json


def delete_log(
    source: Annotated[str, typer.Argument(help="A source that has been removed from the plan.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the log of a removed source for good, and free its name."""
    from featurectl.operations import unused_logs

    project = open_project()
    unused_logs.require_unused(project, source)
    if not yes:
        require_consent(f"delete every event of {source} for good")
    deleted = unused_logs.delete_log(project, source)
    note_warnings(deleted.warnings)
    if as_json:
        print_json(deleted)
    else:
        print(f"Deleted the log of {source}, in {counted(deleted.files, 'file')}.")
