"""Takes the calls of SQL aggregates out of the SQL that merges states, for `Primitives.java` to compute.

What stands around the calls, and their arguments, stay SQL. So an aggregate's one `sql_merge` serves versions too.
"""

import re
from itertools import accumulate

from featurectl.streaming.flink.java import java_functions

_BUILT_IN = ("SUM", "MIN", "MAX")


class Primitives:
    """The distinct calls in the SQL of one series."""

    def __init__(self) -> None:
        own = {name: function.name for name, function in java_functions().items() if function.is_aggregate}
        self._java_names = {name: name for name in _BUILT_IN} | own
        self._opening = re.compile(rf"\b({'|'.join(self._java_names)})\(")
        self._calls: list[tuple[str, str]] = []
        """The name of each call's function in Java, and the SQL of its arguments."""

    @property
    def names(self) -> str:
        """The names of the calls' functions, as `Primitives.java` takes them."""
        return " ".join(name for name, _ in self._calls)

    @property
    def arguments(self) -> list[str]:
        """The SQL of each call's arguments."""
        return [arguments for _, arguments in self._calls]

    def taken_from(self, sql: str, results: str) -> str:
        """Notes each call in the SQL. Returns it with a field of `results` in place of each: `r0`, `r1`, and so on."""
        opening = self._opening.search(sql)
        if opening is None:
            return sql
        rest = sql[opening.end() :]
        end = _closing(rest)
        call = self._java_names[opening[1]], rest[:end]
        if call not in self._calls:
            self._calls.append(call)
        field = f"{results}.r{self._calls.index(call)}"
        return sql[: opening.start()] + field + self.taken_from(rest[end + 1 :], results)


def _closing(sql: str) -> int:
    """Returns the index of the parenthesis that closes one that was opened before this SQL."""
    unquoted = re.sub("'[^']*'", lambda text: " " * len(text[0]), sql)
    depths = accumulate({"(": 1, ")": -1}.get(character, 0) for character in unquoted)
    return list(depths).index(-1)
