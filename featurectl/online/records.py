"""How a record is spelled in the online store: as a JSON object, with the version of its format.

Records say what the rows are good for. They are the heads, the roster, the seals, the writers' offsets and the ends of
the change feed.
"""

import json
from collections.abc import Sequence
from typing import Any

from featurectl.platform.errors import newer_format

FORMAT = 1


def dump_record(fields: dict[str, Any], version: int = FORMAT) -> bytes:
    return json.dumps({"format": version, **fields}).encode()


def parse_record(stored: bytes) -> dict[str, Any]:
    """Returns a record's fields, or none if it is missing or damaged. Either way, the rows are built again."""
    _, fields = parse_versioned(stored, (FORMAT,))
    return fields


def parse_versioned(stored: bytes, known: Sequence[int]) -> tuple[int, dict[str, Any]]:
    """Returns a record's version, which must be one of `known`, and its fields as `parse_record` does."""
    try:
        fields: dict[str, Any] = json.loads(stored)
        version = fields.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError):
        return FORMAT, {}
    if version not in known:
        raise newer_format("a record in the online store", version)
    return version, fields
