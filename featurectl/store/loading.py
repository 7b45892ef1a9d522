"""The methods of `FeatureStore` that load files, and take loads back. Each imports its engine when it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Unpack

from featurectl.platform.errors import InputError, shown
from featurectl.store.arguments import PathLike, Time, paths_of, require_names, silent, words
from featurectl.store.base import Base
from featurectl.store.reports import warned

if TYPE_CHECKING:
    from featurectl.eventlog.ingests import Ingested
    from featurectl.eventlog.loads import Load
    from featurectl.eventlog.reverts import Reversal, Reverted
    from featurectl.formats.readers.style import StyleOptions


class LoadingMethods(Base):
    """Loads files into a source's log, and takes such loads back."""

    def ingest(
        self,
        source: str,
        files: PathLike | Iterable[PathLike],
        *,
        time: Time | None = None,
        snapshot: bool = False,
        replace: tuple[Time, Time] | None = None,
        skip_bad_rows: bool = False,
        allow_repeats: bool = False,
        nulls: Iterable[str] = (),
        on_progress: Callable[[int, int], None] = silent,
        **style: Unpack[StyleOptions],
    ) -> Ingested:
        """Appends the events in files to a source's log, in one commit.

        Training sets see them at once, and lookups after `materialize`. With `replace`, or while the source is
        streaming, this puts them online too.

        Args:
            source: The source's name.
            files: A CSV, Parquet, JSON or xlsx file, a folder of them, or a list of those.
            time: The time of every event, for files that have no column for it. It is also the time of a snapshot.
            snapshot: Whether the files are a keyed source's whole table at `time`. Rows that they lack are deleted.
            replace: Two times, FROM and TO. The same commit removes the events with `FROM <= time < TO`.
            skip_bad_rows: Whether to set bad rows aside in a file, and go on. By default one refuses the whole ingest.
            allow_repeats: Whether rows that equal earlier events, and have no `@id`, count again.
            nulls: The texts that mean null in the files.
            on_progress: Called with the bytes that have been read, and the bytes in all.
            **style: What the files leave open, as with the command's flags: `timezone="Europe/Berlin"`, and so on.

        Returns:
            The id of the `load`, the counts of `events`, `duplicates`, `bad_rows` and events `removed`, and any
            `warnings`, which are also issued.
        """
        from featurectl.eventlog.file_events import FileOptions
        from featurectl.formats.readers.style import Style
        from featurectl.formats.spelling.clocks import local_time
        from featurectl.operations import ingest

        require_names(source=source)
        paths = paths_of(files)
        file_style = Style(**style)
        time_micros = None if time is None else local_time(time, "`time`", file_style)
        options = FileOptions(time_micros, skip_bad_rows, words(nulls, "nulls"), file_style, allow_repeats, snapshot)
        if replace is None:
            result = ingest.ingest(self._project, source, paths, options, on_progress)
        else:
            since, until = (local_time(bound, "`replace`", file_style) for bound in _bounds(replace))
            result = ingest.replace(self._project, source, paths, options, on_progress, (since, until))
        return warned(result)

    def loads(self, source: str) -> list[Load]:
        """Lists a source's ingests that have not been reverted, oldest first.

        Returns:
            For each, its `id`, the `time` of its commit, the paths of its `files`, and how many `events` it added.
        """
        from featurectl.operations.revert import list_loads

        require_names(source=source)
        return list_loads(self._project, source)

    def plan_revert(self, source: str, id: int | str) -> Reversal:
        """Tells what `revert` would do, and changes nothing.

        Returns:
            The `load`, how many events it has `replaced`, and `warnings` of what else would be lost.
        """
        from featurectl.operations.revert import consider

        require_names(source=source)
        return consider(self._project, source, _load_id(id))

    def revert(self, source: str, id: int | str, *, on_build: Callable[[str], None] = silent) -> Reverted:
        """Takes an ingest back, for every time, and corrects the online rows. Its files can then be ingested again.

        Unlike the command, it does not ask. If later events were dropped as its duplicates, it issues a warning before
        it changes anything.

        Args:
            source: The source's name.
            id: The load's id, from `loads` or from the result of `ingest`.
            on_build: Called with a view's name when a build of its rows starts.

        Returns:
            How many `events` were removed, how many that the load had replaced were `restored`, and the `warnings`.
        """
        from featurectl.operations.revert import revert

        reversal = warned(self.plan_revert(source, id))
        result = revert(self._project, source, reversal.load.id, on_build)
        result.warnings = reversal.warnings
        return result


def _bounds(span: object) -> Sequence[object]:
    if not isinstance(span, tuple | list) or len(span) != 2 or any(bound is None for bound in span):
        raise InputError(f"`replace` is {shown(span)}", 'give two times, as in ("2024-03-05", "2024-03-06")')
    return span


def _load_id(given: object) -> int | str:
    """Returns a load's id as a number, if it spells one."""
    if isinstance(given, Integral) and not isinstance(given, bool):
        return int(given)
    if not isinstance(given, str):
        raise InputError(f"`id` is of type {type(given).__name__}", "give the `id` of one of the source's `loads`")
    return int(given) if given.isdecimal() and len(given) < 20 else given
