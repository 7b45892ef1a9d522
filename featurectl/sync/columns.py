"""Finds a source's declared columns among those of a table."""

from collections.abc import Sequence

from featurectl.compiler.plan import Source
from featurectl.formats.fields import given_columns
from featurectl.formats.readers.headers import renamed
from featurectl.platform.errors import InputError, suggest


def columns_to_read(source: Source, names: Sequence[str]) -> dict[str, str]:
    """Returns the table's own name for each column that the source needs. Another case matches, as it does in a file.

    Raises an InputError if a declared column is missing, or is there twice.
    """
    wanted = [column.name for column in given_columns(source)]
    found: dict[str, str] = {}
    for name, own in zip(renamed(names, wanted), names, strict=True):
        if name in found:
            raise InputError(f"the table has two columns named `{name}`", "rename one of them, or select only one")
        if name in wanted:
            found[name] = own
    paths = dict(source.paths)
    for column in source.columns:
        path = paths.get(column.name, column.name)
        parent = path.partition(".")[0]
        if not found.keys() & {column.name, path, parent}:
            hint = f"restore it, or change the declaration and apply that; {suggest(parent, names, 'columns it has')}"
            raise InputError(f"the table has no column `{parent}`", hint)
    return found
