"""Writes a Plan as versioned JSON, and reads it back."""

import json
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from featurectl.compiler.plan import Plan
from featurectl.platform.errors import newer_format

FORMAT = 2


@cache
def _adapter() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)


def dump_plan(plan: Plan) -> str:
    """Returns a plan as JSON. Fields that have their default value are left out."""
    return json.dumps({"format": FORMAT, "plan": _adapter().dump_python(plan, exclude_defaults=True)})


def load_plan(text: str) -> Plan:
    """Returns the plan that `dump_plan` wrote. Raises StoreError if its format is newer than this code's."""
    stored = json.loads(text)
    if stored["format"] == 1:
        _migrate_origins(stored["plan"])
    elif stored["format"] != FORMAT:
        raise newer_format("the registry's plan", stored["format"])
    return _adapter().validate_python(stored["plan"])


def _migrate_origins(plan: dict[str, Any]) -> None:
    """Brings a plan up from format 1, in which a source has a `topic` or a `table` in place of an origin."""
    for source in plan.get("sources", ()):
        for field, kind in (("topic", "kafka"), ("table", "iceberg")):
            if field in source:
                source["origin"] = {"kind": kind, "address": source.pop(field)}
