"""The method of `FeatureStore` that reads the synced origins. It imports its engine when it is first called."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from featurectl.store.arguments import silent, words
from featurectl.store.base import Base

if TYPE_CHECKING:
    from featurectl.sync.rounds import Synced


class SyncMethods(Base):
    """Brings in what is new in databases, Delta tables and folders."""

    def sync(
        self,
        *sources: str,
        skip_bad_rows: bool = False,
        from_start: bool = False,
        on_progress: Callable[[str, int], None] = silent,
    ) -> list[Synced]:
        """Brings the logs and the online rows up to the sources' origins. Each change counts once.

        Args:
            *sources: Sources that are `from postgres`, `sql`, `delta` or `files`. By default, all of those.
            skip_bad_rows: Whether to set bad rows aside in a file, and go on. By default one stops its source.
            from_start: Whether to read each origin again from its start, and add whatever the log lacks.
            on_progress: Called with a source's name, and how many of its rows have been read.

        Returns:
            For each `source`, the counts of `events` and `bad_rows`, and any `warnings`, which are also issued.

        Raises:
            FeaturectlError: A source has failed. The others have been synced, and any more failures are in its notes.
        """
        from featurectl.operations.sync import sync
        from featurectl.sync.rounds import Flags

        names = words(sources, "sources")
        reports, errors = sync(self._project, names, Flags(skip_bad_rows, from_start), on_progress)
        for text in (text for report in reports for text in report.warnings):
            warnings.warn(text, stacklevel=2)
        if errors:
            for other in errors[1:]:
                errors[0].add_note(str(other))
            raise errors[0]
        return reports
