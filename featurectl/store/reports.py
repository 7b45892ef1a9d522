"""Issues the warnings of what a method of `FeatureStore` reports."""

import warnings
from collections.abc import Sequence
from typing import Protocol, TypeVar


class _HasWarnings(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...


_Report = TypeVar("_Report", bound=_HasWarnings)


def warned(report: _Report) -> _Report:
    """Issues a report's warnings at the line of the user's call, and returns the report."""
    for text in report.warnings:
        warnings.warn(text, stacklevel=3)
    return report
