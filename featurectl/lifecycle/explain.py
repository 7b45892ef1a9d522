"""What a declaration compiles to, as plain data."""

from typing import Any

from featurectl.compiler.layout import SLOT_BYTES, Series, layout_of
from featurectl.compiler.plan import Declaration, Plan, Service, View
from featurectl.compiler.render import render
from featurectl.compiler.times import SECOND, format_duration
from featurectl.errors import NotFoundError, suggest
from featurectl.streaming.flink.program import flink_program
from featurectl.streaming.flink.tiles import tile_sql


def explain(plan: Plan, name: str) -> dict[str, Any]:
    """If a view and a source, say, share a name, the one that has more to explain is meant."""
    matches = [(kind, item) for (kind, own), item in plan.declarations.items() if own == name]
    if not matches:
        names = [own for _, own in plan.declarations]
        raise NotFoundError(f"nothing is declared as `{name}`", suggest(name, names, "declarations"))
    return _explain(plan, *matches[-1])


def _explain(plan: Plan, kind: str, item: Declaration) -> dict[str, Any]:
    report: dict[str, Any] = {"kind": kind, "name": item.name, "definition": render(item)}
    if isinstance(item, View):
        layout, sql = layout_of(item), tile_sql(item, plan.source(item.source))
        report |= {
            "version": item.version,
            "series": [_series(series) for series in layout.series],
            "bytes_per_entity": {"one_event": layout.row_bytes(full=False), "most": layout.row_bytes(full=True)},
            "variable_size": any(part.blob_slot for series in layout.series for part in series.parts),
            "expiry_seconds": layout.expiry and layout.expiry // SECOND,
            "flink_sql": [*sql.views, *sql.inserts],
            "flink_program": flink_program(plan, item),
        }
    elif isinstance(item, Service):
        views = dict.fromkeys(lookup.view for lookup in item.lookups)
        report["views"] = [_explain(plan, "view", plan.view(view)) for view in views]
    else:
        readers = [v for v in plan.views if item.name in (v.entities if kind == "entity" else (v.source,))]
        report["used_by"] = [view.name for view in readers]
    return report


def _series(series: Series) -> dict[str, Any]:
    return {
        "step": series.window and format_duration(series.window.step),
        "keeps": series.window and format_duration(series.window.length),
        "most_tiles": series.most_tiles,
        "tile_bytes": series.width * SLOT_BYTES,
        "features": sorted(series.offsets),
    }
