"""Finds or makes the *publication*, which tells PostgreSQL which tables' changes to send."""

import re
from typing import Any

from psycopg import sql

from featurectl.platform.errors import InputError
from featurectl.sync.postgres.session import Connection, one_row, one_value
from featurectl.sync.postgres.slots import NAME_PATTERN
from featurectl.sync.postgres.table import Table

# Servers before 15 have neither `attnames` nor `rowfilter`, which are then null in the JSON.
_PUBLISHED = """
    SELECT pubname AS publication, c.oid, to_jsonb(t) -> 'attnames' AS columns,
        to_jsonb(t) ->> 'rowfilter' IS NOT NULL AS is_filtered
    FROM pg_publication JOIN pg_publication_tables t USING (pubname)
    JOIN pg_namespace n ON nspname = schemaname JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
    WHERE pubinsert AND pubupdate AND pubdelete AND pubtruncate
"""
_RIGHTS = """
    SELECT quote_ident(current_user) AS role, quote_ident(relname || '_changes') AS suggested,
        pg_has_role(relowner, 'USAGE') AND has_database_privilege(current_database(), 'CREATE')
            AND NOT current_setting('transaction_read_only')::bool AS may_publish
    FROM pg_class WHERE oid = %s::oid
"""
_OPTIONS = "WITH (publish_via_partition_root = true)"


def choose_publication(connection: Connection, table: Table, own: str, current: str) -> str:
    """Returns a publication that has every change to the table, after making `own` if that is the best there is.

    The `current` one is kept while it will do. One that has other tables too is the last resort, as all of their
    changes would be sent as well.
    """
    published: dict[str, dict[int, Any]] = {}
    for row in connection.execute(_PUBLISHED):
        # Another source's would go when that source does.
        if row.publication == own or not re.fullmatch(NAME_PATTERN, row.publication):
            published.setdefault(row.publication, {})[row.oid] = row
    fit = [name for name in sorted(published) if _has_every_change(table, published[name])]
    exact = [name for name in fit if published[name].keys() <= table.family]
    for name in (current, own, *exact):
        if name in fit:
            return name
    rights = one_row(connection, _RIGHTS, [table.oid])
    if rights.may_publish:
        _make(connection, table, own)
        return own
    if fit:
        return fit[0]
    statement = f"CREATE PUBLICATION {rights.suggested} FOR TABLE {table.shown} {_OPTIONS};"
    message = f"no publication has every change to {table.shown}, and role {rights.role} may not make one"
    raise InputError(message, f"as the table's owner or a superuser, run `{statement}`")


def drop_publication(connection: Connection, name: str) -> None:
    """Drops a publication, if it exists. A role that may only read can call this for one that does not."""
    if one_value(connection, "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = %s)", [name]):
        connection.execute(sql.SQL("DROP PUBLICATION IF EXISTS {}").format(sql.Identifier(name)))


def _has_every_change(table: Table, published: dict[int, Any]) -> bool:
    needed = {table.oid} if table.oid in published else table.leaves
    if not needed or not needed <= published.keys():
        return False
    rows = [published[oid] for oid in needed]
    return not any(row.is_filtered or (row.columns and not set(table.names) <= set(row.columns)) for row in rows)


def _make(connection: Connection, table: Table, name: str) -> None:
    create = sql.SQL("CREATE PUBLICATION {} FOR TABLE ONLY {} " + _OPTIONS)
    with connection.transaction():  # A stream fails at any change that was made while its publication did not exist.
        drop_publication(connection, name)
        connection.execute(create.format(sql.Identifier(name), table.identifier))
