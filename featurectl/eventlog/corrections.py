"""Takes events out of a log, so that they count at no time."""

from featurectl.eventlog.reader import Correction

__all__ = ["Correction"]
