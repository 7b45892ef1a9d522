"""The kinds of origin that `sync` reads.

A new kind takes an entry here, one in `compiler.origins.ORIGIN_KINDS`, and a class that implements `SyncedOrigin`.
Each kind's module is imported when a source first needs it, because its library may be an extra.
"""

from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from featurectl.compiler.plan import Source
from featurectl.platform.errors import InputError
from featurectl.platform.workspace import Workspace
from featurectl.sync.origin import SyncedOrigin


class _Kind(NamedTuple):
    module: str
    name: str
    """The name of its `SyncedOrigin` in that module."""
    library: str = ""
    """What it imports from the extra that is named after the kind, if it needs one."""
    keeps_state: bool = False
    """Whether it keeps something in the origin, which `release` removes."""


_KINDS = {
    "postgres": _Kind("featurectl.sync.postgres.origin", "PostgresOrigin", "psycopg", keeps_state=True),
    "sql": _Kind("featurectl.sync.sql.origin", "SqlOrigin"),
    "delta": _Kind("featurectl.sync.delta.origin", "DeltaOrigin", "deltalake"),
    "files": _Kind("featurectl.sync.files.origin", "FilesOrigin"),
}


def origin_of(workspace: Workspace, source: Source, namespace: str) -> SyncedOrigin:
    """Returns the origin of a synced source, not yet connected."""
    word = source.origin.kind
    kind = _KINDS[word]
    if kind.library and find_spec(kind.library) is None:
        hint = f'run `pip install ".[{word}]"` in a clone of featurectl'
        raise InputError(f"`from {word}` needs {kind.library}, which is not installed", hint)
    origin: SyncedOrigin = getattr(import_module(kind.module), kind.name)(workspace, source, namespace)
    return origin


def release(workspace: Workspace, source: Source, namespace: str) -> None:
    """Removes what was kept in an origin for a declaration that is no longer applied."""
    if _KINDS[source.origin.kind].keeps_state:
        with closing(origin_of(workspace, source, namespace)) as origin:
            origin.release()
