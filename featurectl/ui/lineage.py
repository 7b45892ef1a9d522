"""Lays out the lineage: a column each of sources, views, services and models."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from featurectl.compiler.plan import Plan
from featurectl.lifecycle.models import Listed

KINDS = ("source", "view", "service", "model")
WIDTH, HEIGHT, _COLUMN, _ROW, _TOP = 200, 30, 290, 40, 28


@dataclass(frozen=True)
class Node:
    kind: str
    name: str
    x: int
    y: int


@dataclass(frozen=True)
class Lineage:
    nodes: list[Node]
    edges: list[tuple[Node, Node]]
    width: int
    height: int


def lineage(plan: Plan, models: Sequence[Listed]) -> Lineage:
    parents: list[dict[str, list[str]]] = [
        {source.name: [] for source in plan.sources},
        {view.name: [view.source] for view in plan.views},
        {service.name: list(dict.fromkeys(one.view for one in service.lookups)) for service in plan.services},
        {one.model.name: [one.model.service or ""] for one in sorted(models, key=lambda one: one.role == "live")},
    ]
    rows = max(map(len, parents))
    nodes, edges, before = list[Node](), [], dict[str, Node]()
    for column, (kind, named) in enumerate(zip(KINDS, parents, strict=True)):
        found = {name: [before[parent] for parent in names if parent in before] for name, names in named.items()}
        # Each goes near what it reads, so that few lines cross.
        order = sorted(found, key=lambda name, found=found: fmean([node.y for node in found[name]] or [0]))  # type: ignore[misc]
        top = _TOP + (rows - len(order)) * _ROW // 2
        before = {name: Node(kind, name, column * _COLUMN + 1, top + row * _ROW) for row, name in enumerate(order)}
        nodes += before.values()
        edges += [(parent, before[name]) for name in order for parent in found[name]]
    return Lineage(nodes, edges, 3 * _COLUMN + WIDTH + 2, _TOP + rows * _ROW)
