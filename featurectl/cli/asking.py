"""Asks before a command removes data."""

import sys

import typer

from featurectl.platform.errors import InputError


def require_consent(action: str) -> None:
    """Returns only if the user agrees to the action, such as "delete the log". With no terminal to ask at, it fails."""
    if not sys.stdin.isatty():
        raise InputError(f"this would {action}, and there is no terminal to ask at", "add `--yes` to go ahead")
    typer.confirm(f"This will {action}. Go ahead?", abort=True, err=True)
