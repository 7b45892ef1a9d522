"""Results go to standard output, and progress to standard error. Users' text is never read as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import datetime
from itertools import count
from typing import Annotated, Any

import typer

from featurectl.compiler import times

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=plain))


def plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return times.format_time(times.to_micros(value))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    for line in _aligned(rows):
        print(indent + line)


def _aligned(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


@contextmanager
def live_table() -> Iterator[Callable[[str, Iterable[Sequence[object]]], None]]:
    """Yields a function to call with a title and rows. On a terminal each table takes the place of the last."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console, calls = Console(stderr=True), count()
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:

        def show(title: str, rows: Iterable[Sequence[object]]) -> None:
            text = "\n".join(["", title, *_aligned(rows)])
            if console.is_terminal:
                live.update(Text(text), refresh=True)
            elif next(calls) % 8 == 0:
                note(text)

        yield show


def note(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def noting_interrupts() -> Iterator[None]:
    """For work that can say how far it had got."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        for text in getattr(interrupt, "__notes__", ()):
            note(f"interrupted: {text}")
        raise


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def announce_build(view: str) -> None:
    note(f"building {view}")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the bytes done and the bytes in all. Shown on a terminal only."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.SpinnerColumn(finished_text=""),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        # One byte stays undone, because the work goes on after the last byte is read.
        yield lambda done, total: bar.update(task, completed=done, total=total + 1)
