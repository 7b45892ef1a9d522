"""Binds the annotations that give a source's columns their roles, such as `@time` and `@key`."""

from featurectl.compiler.plan import Column
from featurectl.compiler.types import BOOL, INT, STRING, TIMESTAMP
from featurectl.dsl import syntax
from featurectl.dsl.diagnostics import Fault

ROLES = {
    "@time": (TIMESTAMP,),
    "@id": (STRING, INT),
    "@arrived": (TIMESTAMP,),
    "@key": (STRING, INT, BOOL, TIMESTAMP),
    "@changed": (TIMESTAMP,),
    "@deleted": (BOOL,),
}
"""The types that a column may have, for each role."""
_NOT_OF_A_KEY = {
    "@id": "`@id` names one event, and `@key` the row that each event is a version of. Remove `@id`",
    "@changed": "a row's versions share its key, and differ in when they took effect. Remove one of the two",
    "@deleted": "a delete has the key of the row that it removes. Remove one of the two",
}
"""The roles that a column of the key cannot have too, each with the hint."""


class Roles:
    """Gathers the roles of one source's columns."""

    def __init__(self) -> None:
        self._given: dict[str, dict[str, syntax.Name]] = {role: {} for role in ROLES}
        """For each role, the columns that have it, each with its annotation."""

    def add(self, annotation: syntax.Name, column: Column) -> None:
        """Gives a column the role that an annotation names, or raises a Fault."""
        role = annotation.text
        taken = self.column(role)
        if taken and role != "@key":
            raise Fault(annotation.span, f"a source has one `{role}` column", f"`{taken}` has it already")
        if column.type not in ROLES[role]:
            hint = f"declare `{column.name}` as {' or '.join(map(str, ROLES[role]))}"
            raise Fault(annotation.span, f"a column of type {column.type} cannot be `{role}`", hint)
        self._given[role][column.name] = annotation

    def column(self, role: str) -> str | None:
        """Returns the name of the column that has this role, or None."""
        return next(iter(self._given[role]), None)

    @property
    def key(self) -> tuple[str, ...]:
        """The names of the `@key` columns, sorted, so that the order of the declaration makes no difference."""
        return tuple(sorted(self._given["@key"]))

    def check_versions(self) -> None:
        """Raises a Fault if the roles that describe versions do not fit together."""
        for role in ("@changed", "@deleted"):
            column = self.column(role)
            if column and not self.key:
                hint = "mark the column that says which row has changed: `order_id: int @key`"
                raise Fault(self._given[role][column].span, f"`{role}` needs a `@key` column", hint)
        for role, hint in _NOT_OF_A_KEY.items():
            column = self.column(role)
            if column and column in self.key:
                raise Fault(self._given[role][column].span, f"a `@key` column cannot be `{role}` too", hint)
