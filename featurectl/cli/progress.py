"""Displays of progress on standard error. Users' text is never read as markup.

Rich is imported inside the functions, so that the commands which show no progress start sooner.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from featurectl.cli.output import aligned, note

_TABLES_PER_PRINT = 8
"""Where tables cannot replace one another, as in a log file, only one in so many is printed."""


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the bytes done and the bytes in all. The bar shows only on a terminal."""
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


@contextmanager
def spinner() -> Iterator[Callable[[str], None]]:
    """Yields a function to call with a line about work of an unknown size. The line shows only on a terminal."""
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda line: status.update(Text(line))


@contextmanager
def live_table() -> Iterator[Callable[[str, Iterable[Sequence[object]]], None]]:
    """Yields a function to call with a title and rows. On a terminal each table takes the place of the last."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    calls = count()
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:

        def show(title: str, rows: Iterable[Sequence[object]]) -> None:
            text = "\n".join(["", title, *aligned(rows)])
            if console.is_terminal:
                live.update(Text(text), refresh=True)
            elif next(calls) % _TABLES_PER_PRINT == 0:
                note(text)

        yield show
