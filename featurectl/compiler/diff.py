"""What changes between two Plans."""

import difflib
from dataclasses import dataclass
from typing import Literal

from featurectl.compiler.plan import Declaration, Plan, View
from featurectl.compiler.render import render


@dataclass(frozen=True)
class Change:
    action: Literal["add", "change", "remove"]
    kind: str
    name: str
    lines: tuple[str, ...]
    """The lines that come and go, each after `+ ` or `- `."""
    builds: bool
    """The view's rows are built anew from the log."""
    destructive: bool
    """Something that callers may be using goes away."""


def diff(old: Plan, new: Plan) -> tuple[Change, ...]:
    before, after = old.declarations, new.declarations
    return tuple(
        _change(*key, before.get(key), after.get(key)) for key in after | before if before.get(key) != after.get(key)
    )


def _change(kind: str, name: str, old: Declaration | None, new: Declaration | None) -> Change:
    before, after = render(old) if old else [], render(new) if new else []
    lines = []
    for tag, old_from, old_to, new_from, new_to in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if tag != "equal":
            lines += [f"- {line}" for line in before[old_from:old_to]] + [
                f"+ {line}" for line in after[new_from:new_to]
            ]
    builds = isinstance(new, View) and not (isinstance(old, View) and old.version == new.version)
    action: Literal["add", "change", "remove"] = "add" if old is None else "remove" if new is None else "change"
    return Change(action, kind, name, tuple(lines), builds, destructive=new is None and kind != "entity")
