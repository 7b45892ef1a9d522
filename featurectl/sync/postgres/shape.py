"""A table's *shape* is a hash of everything that can change its rows, or hide their changes, without a word in the WAL.

While it stays the same, the stream tells all. When it differs, a new snapshot finds what the stream did not tell. A
catalog row's `xmin` is part of it, so an alteration that has been undone counts too.
"""

import hashlib

from featurectl.compiler.plan import Source
from featurectl.sync.postgres.session import Connection
from featurectl.sync.postgres.table import TREE, Table

_FACTS = f"""
    WITH RECURSIVE root AS (
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = %(schema)s AND relname = %(name)s
    ), {TREE},
    publication AS (SELECT oid, xmin FROM pg_publication WHERE pubname = %(publication)s)
    -- A table gets a new file when it is rewritten, and so does a partition that is truncated by itself.
    SELECT concat_ws(' ', 'file', oid, relfilenode, relreplident) FROM pg_class WHERE oid = ANY (ARRAY(TABLE tree))
    UNION ALL SELECT concat_ws(' ', 'partition', inhrelid, xmin) FROM pg_inherits
        WHERE inhrelid = ANY (ARRAY(TABLE tree))
    UNION ALL SELECT concat_ws(' ', 'column', attnum, xmin) FROM pg_attribute
        WHERE attrelid = (TABLE root) AND attname = ANY (%(columns)s::name[])
    UNION ALL SELECT concat_ws(' ', 'unique', indkey) FROM pg_index
        WHERE indrelid = (TABLE root) AND indisunique AND indisvalid
    UNION ALL SELECT concat_ws(' ', 'label', oid, enumlabel) FROM pg_enum WHERE enumtypid = ANY (%(types)s::oid[])
    UNION ALL SELECT concat_ws(' ', 'publication', oid, xmin) FROM publication
    UNION ALL SELECT concat_ws(' ', 'published', oid) FROM pg_publication_rel
        WHERE prpubid = (SELECT oid FROM publication)
        AND prrelid IN (TABLE tree UNION SELECT relid FROM pg_partition_ancestors((TABLE root)))
"""
_PUBLISHED_SCHEMAS = """
    UNION ALL SELECT concat_ws(' ', 'schema', oid) FROM pg_publication_namespace
        WHERE pnpubid = (SELECT oid FROM publication)
"""


def shape_of(connection: Connection, source: Source, table: Table, publication: str) -> str:
    """Returns the shape of whichever table has that one's name now, as this source and this publication see it."""
    parameters = {
        "schema": table.schema,
        "name": table.name,
        "publication": publication,
        "columns": table.names,
        "types": [oid for column in table.columns for oid in (column.base_type, column.item_type)],
    }
    query = _FACTS + _PUBLISHED_SCHEMAS if connection.info.server_version >= 150_000 else _FACTS
    facts = {fact for (fact,) in connection.execute(query, parameters, prepare=True)}
    paths = dict(source.paths)
    facts.update(f"declared {column.name} {column.type} {paths.get(column.name)}" for column in source.columns)
    return hashlib.sha256("\0".join(sorted(facts)).encode()).hexdigest()[:16]
