"""What changes between two Plans."""

import difflib
from dataclasses import dataclass
from typing import Literal

from featurectl.compiler.plan import About, Declaration, Plan, View
from featurectl.compiler.render import render

_Described = tuple[Declaration, About]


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
    before, after = ({key: (i, plan.about(i)) for key, i in plan.declarations.items()} for plan in (old, new))
    return tuple(
        _change(*key, before.get(key), after.get(key)) for key in after | before if before.get(key) != after.get(key)
    )


def _change(kind: str, name: str, was: _Described | None, now: _Described | None) -> Change:
    before, after = render(*was) if was else [], render(*now) if now else []
    old, new = was and was[0], now and now[0]
    lines = []
    for tag, old_from, old_to, new_from, new_to in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if tag != "equal":
            lines += [f"- {line}" for line in before[old_from:old_to]] + [
                f"+ {line}" for line in after[new_from:new_to]
            ]
    builds = isinstance(new, View) and not (isinstance(old, View) and old.version == new.version)
    action: Literal["add", "change", "remove"] = "add" if old is None else "remove" if new is None else "change"
    return Change(action, kind, name, tuple(lines), builds, destructive=new is None and kind != "entity")
