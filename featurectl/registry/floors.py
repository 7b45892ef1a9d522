"""How far each generation had got when it was last put online. A head that is behind that shows a store's loss.

SQLAlchemy is imported only to write, so that a process which only reads the registry starts without it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from featurectl.platform.errors import newer_format
from featurectl.registry.database import Database

FORMAT = 1
_GENERATIONS_PER_VIEW = 16


class FloorRecords:
    """The floors of each view's latest generations. A floor is a position in the log."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last: tuple[str, Mapping[str, int]] = "", {}
        """The record that was last read, and its floors. They are one value, so that threads see them agree."""

    def known(self) -> Mapping[str, int]:
        """Returns what `read` last did. It is the same object until a floor changes."""
        _, floors = self._last
        return floors

    def read(self) -> Mapping[str, int]:
        """Returns each generation's floor, by its id."""
        text = self._text()
        last_text, floors = self._last
        if text != last_text:
            floors = {name: floor for of_view in _parse(text)["views"].values() for name, floor in of_view.items()}
            self._last = text, floors
        return floors

    def was_written(self, store: str) -> bool:
        """Returns whether the online store of this name is one of those that rows were last put in."""
        return _digest(store) in _parse(self._text()).get("stores", ())

    def note(self, changes: Mapping[str, Mapping[str, int]], stores: Sequence[str] = ()) -> None:
        """Stores new floors, given by view and then by generation, and the names of any stores that were written.

        Callers hold the workspace's `online` lock.
        """
        from featurectl.registry.tables import floors

        old_text = self._text()
        before = _parse(old_text)
        views = dict(before["views"])
        for view, new in changes.items():
            others = [(name, floor) for name, floor in views.get(view, {}).items() if name not in new]
            oldest_first = [*others, *new.items()]
            views[view] = dict(oldest_first[-_GENERATIONS_PER_VIEW:])
        record = {"format": FORMAT, "views": views, "stores": list(map(_digest, stores)) or before.get("stores", [])}
        if record == before:
            return
        project = self._database.project
        text = json.dumps(record)
        with self._database.transaction() as connection:
            if not old_text:
                floors.create(connection, checkfirst=True)
            connection.execute(floors.delete().where(floors.c.project == project))
            connection.execute(floors.insert().values(project=project, record=text))
        self.read()

    def _text(self) -> str:
        """Returns the project's record, or "" if it has none."""
        query = "SELECT record FROM featurectl_floors WHERE project = :project"
        rows = self._database.query(query, "featurectl_floors")
        return rows[0][0] if rows else ""


def _digest(store: str) -> str:
    return hashlib.sha256(store.encode()).hexdigest()[:16]


def _parse(text: str) -> dict[str, Any]:
    if not text:
        return {"views": {}}
    stored: dict[str, Any] = json.loads(text)
    if stored["format"] != FORMAT:
        raise newer_format("the registry's record of what is online", stored["format"])
    return stored
