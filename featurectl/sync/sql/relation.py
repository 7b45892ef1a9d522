"""Turns the text of `from sql "..."` into SQL that can follow a FROM."""

import re
from collections.abc import Callable

_TOKEN = re.compile(
    r"""
    (?P<comment> --[^\n]* | /\*.*?\*/ )
    | '[^']*' | "[^"]*" | `[^`]*` | (?P<tag>\$\w*\$) .*? (?P=tag) | \w+ | \S
    """,
    re.DOTALL | re.VERBOSE,
)
_STARTS_OF_QUERIES = ("select", "with", "values", "(")
_PART = re.compile(r'"((?:[^"]|"")+)"|`([^`]+)`|\[([^\]]+)\]|([^.]+)')


def spellings(text: str, quoted: Callable[[str], str]) -> list[str]:
    """Returns the SQL for a query, or that of each table that a name may mean, the likeliest first.

    A name is always quoted, so `order` and `user` are tables like any other. Unless the user has quoted it too, it may
    be in the case to which the database folds names.
    """
    tokens = [token for token in _TOKEN.finditer(text) if not token["comment"]]
    while tokens and tokens[-1][0] == ";":
        tokens.pop()
    if len(tokens) > 1 and tokens[0][0].lower() in _STARTS_OF_QUERIES and tokens[1][0] != ".":
        return [f"(\n{text[: tokens[-1].end()]}\n)"]
    name = text.strip().removesuffix(";")
    folds: tuple[Callable[[str], str], ...] = (str, str.lower, str.upper)
    return list(dict.fromkeys(".".join(map(quoted, _parts(name, fold))) for fold in folds))


def _parts(name: str, fold: Callable[[str], str]) -> list[str]:
    return [
        in_quotes.replace('""', '"') or in_backticks or in_brackets or fold(bare.strip())
        for in_quotes, in_backticks, in_brackets, bare in _PART.findall(name)
    ]
