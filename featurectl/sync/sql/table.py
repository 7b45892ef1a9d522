"""A source's table or query, as one connection sees it."""

from collections.abc import Generator
from functools import cached_property

from featurectl.compiler import times
from featurectl.compiler.plan import Source
from featurectl.formats.convert import Raw
from featurectl.platform.errors import InputError
from featurectl.sync.columns import columns_to_read
from featurectl.sync.origin import Lag
from featurectl.sync.sql.drivers import Driver, cause_of
from featurectl.sync.sql.relation import spellings
from featurectl.sync.sql.stamps import StampColumn, first_row, first_value, stamp_column


class Table:
    """The queries of a source. A row's *stamp* is its `@changed`, or else its `@time`."""

    def __init__(self, driver: Driver, source: Source) -> None:
        """Finds the table and its columns, or raises an InputError."""
        self._driver = driver
        self._source = source
        self._relation, names = self._find()
        self._columns = {name: f"t.{driver.quoted(own)}" for name, own in columns_to_read(source, names).items()}
        self.count: int | None = None
        """The number of rows, or of keys, as of the last call of `rows` that was asked for it."""

    def rows(self, since: int | None, with_count: bool) -> Generator[dict[str, Raw], None, None]:
        """Yields the columns of at least those rows whose stamps are null, or at that time or later."""
        columns = list(self._columns.values())
        if with_count:  # It is in the same statement, so that both see the same commits.
            columns.append(f"({self._count_query()})")
        selected = ", ".join(f"{column} AS c{index}" for index, column in enumerate(columns))
        query = f"SELECT {selected} FROM {self._relation}"
        if since is not None and self._stamps:
            # To whole seconds, which every database reads, and one more for those that round.
            query += f" WHERE {self._is_since((since // times.SECOND - 1) * times.SECOND)}"
        self.count = None
        for batch in self._driver.batches(query):
            if with_count and len(batch[-1]):
                count = batch[-1][0]
                self.count = int(count if isinstance(batch[-1], list) else count.as_py())
            yield dict(zip(self._columns, batch, strict=False))
        if with_count and self.count is None:
            self.count = int(first_value(self._driver, self._count_query()))

    def lag(self, newest: int | None) -> Lag:
        """Returns how many rows have stamps after `newest`, and how old the earliest of those stamps is."""
        if newest is None:
            return Lag(int(first_value(self._driver, f"SELECT count(*) FROM {self._relation}")), "row")
        if not self._stamps:
            return Lag()
        now = times.now()
        read = newest + 999  # SQLite compares only milliseconds.
        behind = 0
        earliest = now
        for index, stamp in enumerate(self._stamps):
            if stamp.newest is None or stamp.newest <= read:
                continue
            if not (stamp.bound and stamp.is_exact):  # Only the latest of such stamps is known.
                return Lag(seconds=max(now - stamp.newest, 0) / times.SECOND)
            # The cursor never passes a stamp in the future, and a column is the stamp only where the others are null.
            tests = [f"{stamp.sql} > {stamp.bound(read)}", f"{stamp.sql} <= {stamp.bound(now)}"]
            tests += [f"{other.column} IS NULL" for other in self._stamps[:index]]
            query = f"SELECT count(*), min({stamp.sql}) FROM {self._relation} WHERE {' AND '.join(tests)}"
            count, least = first_row(self._driver, query)
            if count:
                behind += int(count)
                earliest = min(earliest, stamp.time_of(least))
        return Lag(behind, "row", (now - earliest) / times.SECOND)

    def _find(self) -> tuple[str, list[str]]:
        causes = []
        for spelling in spellings(self._source.origin.address, self._driver.quoted):
            try:
                return f"{spelling} t", self._driver.names(f"SELECT * FROM {spelling} t WHERE 1 = 0")
            except Exception as error:  # Each driver has errors of its own.
                causes.append(cause_of(error))
        hint = "check the text after `from sql`, the database in the setting `connections`, and this user's rights"
        raise InputError(f"the database refuses the query: {causes[0]}", hint)

    @cached_property
    def _stamps(self) -> list[StampColumn]:
        """The columns of which the first that is not null has a row's stamp. There are none if one is nested."""
        source = self._source
        columns = [self._column_of(name) for name in dict.fromkeys([source.changed or source.time, source.time])]
        if None in columns:
            return []
        return [stamp_column(self._driver, self._relation, column) for column in columns if column]

    def _is_since(self, time: int) -> str:
        *earlier, last = self._stamps
        test = f"{last.since(time)} OR {last.sql} IS NULL"
        for stamp in earlier:
            # Where SQLite cannot read the stamp, it is null to the query, but may not be to us.
            test = f"{stamp.since(time)} OR ({stamp.sql} IS NULL AND ({stamp.column} IS NOT NULL OR {test}))"
        return test

    def _count_query(self) -> str:
        keys = [self._column_of(name) for name in self._source.key]
        if not keys or None in keys:
            return f"SELECT count(*) FROM {self._relation}"
        distinct = ", ".join(f"{column} AS k{index}" for index, column in enumerate(keys))
        return f"SELECT count(*) FROM (SELECT DISTINCT {distinct} FROM {self._relation}) k"

    def _column_of(self, name: str) -> str | None:
        """Returns the SQL for a declared column, or None if it is inside another."""
        return self._columns.get(dict(self._source.paths).get(name, name))
