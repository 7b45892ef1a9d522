"""Takes whole transactions from the stream, as many as make one commit of the log."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from featurectl.sync.origin import Batch, Rows
from featurectl.sync.postgres.changes import Changes
from featurectl.sync.postgres.place import Place
from featurectl.sync.postgres.server import Moment
from featurectl.sync.postgres.transactions import Transaction, Transactions
from featurectl.sync.postgres.values import CHUNK_BYTES, CHUNK_ROWS

_MOST_CHANGES = 2 * CHUNK_ROWS
_MOST_BYTES = 2 * CHUNK_BYTES
"""With `_MOST_CHANGES`, the size at which a batch takes no further transaction."""


def next_batch(
    transactions: Transactions,
    place: Place,
    goal: Moment,
    is_patient: bool,
    changes_of: Callable[[list[Transaction]], Changes],
) -> Batch | None:
    """Returns the next transactions before the goal, or None if there are none."""
    taken: list[Transaction] = []
    count = 0
    size = 0
    while coming := transactions.peek(goal.lsn, is_patient):
        if taken and (coming.truncates or count >= _MOST_CHANGES or size >= _MOST_BYTES):
            break
        taken.append(transactions.take())
        count += coming.count
        size += coming.size
    if not taken:
        return None
    after_last = replace(place, time=max(place.time, taken[-1].committed), last_commit=taken[-1].mark)
    cursor = place_reached(transactions, after_last, goal).as_cursor()
    changes = changes_of(taken)

    def rows() -> Iterator[Rows]:
        yield from changes
        if changes.needs_snapshot:
            cursor["shape"] = ""
            batch.is_last = False
        if changes.passed_over:
            batch.warnings.append(f"left out bad versions that the table has since replaced: {changes.passed_over:,}")

    batch = Batch("changes", rows(), cursor, is_last=coming is None)
    return batch


def place_reached(transactions: Transactions, place: Place, goal: Moment) -> Place:
    """Returns the place, moved on to where the stream has been taken."""
    time = max(place.time, goal.time) if transactions.reached >= goal.lsn else place.time
    return replace(place, lsn=transactions.reached, time=time)
