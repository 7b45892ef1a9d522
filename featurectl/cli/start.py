"""Commands that make a project: init and demo."""

import shlex
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from featurectl.cli.output import Json, note, print_json


def init(
    folder: Annotated[Path, typer.Argument(help="Made if it does not exist.")] = Path(), as_json: Json = False
) -> None:
    """Start a project, with a small example to edit."""
    from featurectl.demo.starter import NEXT_STEPS, write_starter

    written = write_starter(folder)
    if as_json:
        print_json({"project": str(folder.resolve()), "files": written})
    else:
        print(f"Wrote {', '.join(written)} in {folder.resolve()}")
        _print_next(folder, NEXT_STEPS)


def demo(
    folder: Annotated[Path | None, typer.Argument(help="A new folder for the project. Default: flights-demo.")] = None,
    as_json: Json = False,
) -> None:
    """Run the example: a year of New York flights, from files to a training set and an online lookup."""
    from featurectl.demo.flights import NEXT_STEPS, run_demo

    names = (Path("flights-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder = folder or next(name for name in names if not name.exists())
    result = run_demo(folder, note)
    if as_json:
        print_json(result)
    else:
        print(f"\nIngested {result.flights:,} flights.")
        print(
            f"The training set has {result.training_rows:,} rows and {result.features} features: {result.training_set}"
        )
        verdict = f"{result.mismatches:,} DIFFER" if result.mismatches else "all agree"
        print(f"Online and offline at {result.instant}: {result.compared:,} values compared, {verdict}.")
        _print_next(folder, NEXT_STEPS)
    if result.mismatches:
        raise typer.Exit(1)


def _print_next(folder: Path, steps: list[str]) -> None:
    print("\nTry next:")
    for step in [f"cd {shlex.quote(str(folder))}"] * (folder != Path()) + steps:
        print(f"  {step}")
