"""Finds which rows of an `overlapping` batch the log lacks.

Events are counted, and not only compared: of three equal rows, where the log has two, one is new. A row that is the
only one with its `@key` is the current one, so it is new unless it equals that key's newest version.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from featurectl.compiler import times
from featurectl.compiler.plan import CHANGED
from featurectl.eventlog import twins
from featurectl.eventlog.duck import Duck
from featurectl.eventlog.log import Log
from featurectl.eventlog.reader import POSITION, Range
from featurectl.eventlog.staging import NUMBER, Staged, scan_logged, scan_staged, span_of, staged_names
from featurectl.eventlog.versions import is_newest_sql, key_sql


class Unlogged(NamedTuple):
    """The SQL for the staged rows that equal no logged event."""

    new: str
    updated: str | None = None
    """Those that seem to be a logged event with other values, and would count twice. They are not among the `new`."""


def unlogged_events(duck: Duck, log: Log, staged: Staged, naming: Collection[str] | None) -> Unlogged | None:
    """Compares the rows of a source with no `@key`. Returns None if the log has nothing to compare them with.

    A row seems updated if an event with its time and its `naming` columns is no longer among the rows. With no
    `naming`, none does.
    """
    source = log.source
    names = twins.compared(source)
    span = span_of([staged])
    logged = scan_logged(duck, log, names, span)
    if logged is None:
        return None
    given = scan_staged(duck, [staged])
    new = duck.keep("unlogged", _without(log, given, logged, names))
    if not duck.fetch_value(f"SELECT count(*) FROM {new}"):
        return Unlogged(new)

    # An event that was logged before a column was declared is null there, and is still the same event.
    earliest = min(file.least(log.field_ids[POSITION]) for file in log.files(span))
    gained = [name for name in names if log.given_since(name) > earliest]
    gone = duck.keep("gone", _without(log, logged, given, names))
    if gained:
        is_older = f"{NUMBER} < {min(max(map(log.given_since, gained)), log.end) - log.end:d}"
        names = [name for name in names if name not in gained]
        older = f"(FROM {gone} WHERE {is_older})"
        gone = f"(FROM {gone} WHERE NOT {is_older} UNION ALL {_without(log, older, new, names)})"
        new = duck.keep("unlogged_but_for_gained", _without(log, new, older, names))
    if naming is None:
        return Unlogged(new)

    # The gate itself tells an event with an id from its twin.
    gone = f"(FROM {gone} WHERE NOT ({twins.has_id_sql(source)}))"
    identity = [name for name in names if name in naming or name == source.time]
    unpaired = duck.keep("unpaired", _without(log, new, gone, identity))
    return Unlogged(unpaired, f"(FROM {new} ANTI JOIN {unpaired} USING ({NUMBER}))")


def unlogged_versions(duck: Duck, log: Log, staged: Staged) -> Unlogged | None:
    """Compares the rows of a source with a `@key`. Returns None if the log has nothing to compare them with.

    A current row whose own time would leave it behind the version that it replaces takes effect now.
    """
    source = log.source
    columns = staged_names(source)
    changed = columns[CHANGED]
    key = key_sql(source)
    names = twins.compared(source)
    given = scan_staged(duck, [staged])
    # A version never takes effect before its own time, so earlier files have none of these rows.
    earliest = duck.fetch_value(f"SELECT epoch_us(min({changed})) FROM {given}")
    files = [file for file in log.files(Range()) if file.may_hold(log.field_ids[CHANGED], ">=", earliest)]
    logged = scan_logged(duck, log.only(files), [*names, CHANGED], Range()) if files else None
    if logged is None:
        return None
    logged = f"(FROM {logged} SEMI JOIN {given} USING ({key}))"
    repeated = duck.keep("repeated_keys", f"SELECT {key} FROM {given} GROUP BY ALL HAVING count(*) > 1")
    given_history, logged_history = (f"(FROM {side} SEMI JOIN {repeated} USING ({key}))" for side in (given, logged))
    newest = f"""(
        SELECT {key}, {changed} AS replaced, {_content(log, names)} AS old FROM {logged} QUALIFY {is_newest_sql(source)}
    )"""
    stated = columns[source.changed] if source.changed else "NULL"
    is_behind = f"{changed} < replaced OR ({changed} = replaced AND {stated} IS NULL)"
    effect = f"if({is_behind}, greatest(make_timestamptz({times.now():d}::BIGINT), replaced), {changed})"
    query = f"""
        SELECT given.* REPLACE ({effect} AS {changed})
        FROM (FROM {given} ANTI JOIN {repeated} USING ({key})) AS given LEFT JOIN {newest} USING ({key})
        WHERE old IS DISTINCT FROM {_content(log, names)}
        UNION ALL BY NAME {_without(log, given_history, logged_history, names)}
    """
    return Unlogged(duck.keep("unlogged", query))


def _without(log: Log, rows: str, others: str, names: Iterable[str]) -> str:
    """Returns a query for the `rows` that are left once each of the `others` has taken one equal to it in `names`."""
    content = _content(log, names)
    return f"""(
        SELECT ours.* EXCLUDE (content)
        FROM (SELECT *, {content} AS content FROM {rows}) AS ours
        LEFT JOIN (SELECT {content} AS content, count(*) AS taken FROM {others} GROUP BY ALL) AS theirs
            ON ours.content IS NOT DISTINCT FROM theirs.content
        QUALIFY row_number() OVER (PARTITION BY ours.content ORDER BY {NUMBER}) > coalesce(taken, 0)
    )"""


def _content(log: Log, names: Iterable[str]) -> str:
    """Returns the SQL for these staged columns as one value."""
    columns = staged_names(log.source)
    return f"struct_pack({', '.join(columns[name] for name in names)})"
