"""The count and the log of the online rows that have been made again without anyone's asking."""

import logging
from typing import Literal

from prometheus_client import Counter

Cause = Literal["damaged", "lost", "behind"]

REPAIRS = Counter("featurectl_repaired_rows", "Online rows made again from the log, by cause.", ("view", "cause"))
logger = logging.getLogger("featurectl.repair")
_REASONS = {
    "damaged": "they were damaged",
    "lost": "the online store had lost them",
    "behind": "the online store had lost its last writes, or all of its data",
}


def note_repair(view: str, cause: Cause, rows: int) -> None:
    """Counts and logs a repair of that many rows, unless they are none. It names no entity."""
    if rows:
        REPAIRS.labels(view, cause).inc(rows)
        fields = {"view": view, "cause": cause, "rows": rows}
        text = "rows of view `%s` were made again from the log, as %s: %d"
        logger.warning(text, view, _REASONS[cause], rows, extra={"fields": fields})
