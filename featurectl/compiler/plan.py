"""Defines the Plan: a project with every name resolved and every type known. Engines accept nothing else."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeVar

from featurectl.compiler.graph import Graph, Node
from featurectl.compiler.origins import DIRECT, Origin
from featurectl.compiler.times import default_step, format_duration
from featurectl.compiler.types import BOOL, TIMESTAMP, Type
from featurectl.platform.errors import NotFoundError, suggest

CHANGED = "__changed"
"""When a version took effect. The gate gives every version this column, whatever its source declares."""
DELETED = "__deleted"
"""Whether a version is a delete. Like `CHANGED`, it is never null."""


@dataclass(frozen=True)
class Expr:
    """An expression whose names are resolved, and in which every conversion is explicit.

    `op` is `literal`, with a constant as its `value`; `column`, with the column's name; `feature`, with
    `LOOKUP.FEATURE`; or else a key of FUNCTIONS, which is applied to `args`.
    """

    op: str
    type: Type
    args: tuple["Expr", ...] = ()
    value: bool | int | float | str | None = None

    def leaves(self, op: str) -> Iterator["Expr"]:
        """Yields every part of the expression that has this `op`, from left to right."""
        if self.op == op:
            yield self
        for arg in self.args:
            yield from arg.leaves(op)


def canonical(expr: Expr | None) -> list[object]:
    """Returns the form that versions and row layouts are derived from. Changing it orphans every stored row."""
    if expr is None:
        return []
    return [expr.op, str(expr.type), expr.value, *map(canonical, expr.args)]


def fingerprint(canonical_form: object) -> str:
    """Returns a short hash of JSON data. These hashes are stored, so the way that they are made cannot change."""
    return hashlib.sha256(json.dumps(canonical_form).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Column:
    """A column of a source or of a request."""

    name: str
    type: Type


@dataclass(frozen=True)
class Output:
    """A named expression: an output of a service, or a computed column of a source."""

    name: str
    expr: Expr


@dataclass(frozen=True)
class Entity:
    """A kind of thing that features describe, with the columns that identify one."""

    name: str
    keys: tuple[Column, ...]


@dataclass(frozen=True)
class Source:
    """A stream of events. `time`, `id`, `arrived`, `key`, `changed` and `deleted` name the columns so annotated.

    If it has a `key`, each event is a whole new version of the row with that key.
    """

    name: str
    columns: tuple[Column, ...]
    time: str
    id: str | None = None
    arrived: str | None = None
    origin: Origin = DIRECT
    paths: tuple[tuple[str, str], ...] = ()
    """The columns that are nested fields, each with its dotted path."""
    computed: tuple[Output, ...] = ()
    """The computed columns, only to be shown. The log lacks them, and views hold their expressions in full."""
    key: tuple[str, ...] = ()
    changed: str | None = None
    deleted: str | None = None

    @property
    def logged_columns(self) -> tuple[Column, ...]:
        """The columns of an event that has been validated: the declared ones, and those of a version."""
        if not self.key:
            return self.columns
        return (*self.columns, Column(CHANGED, TIMESTAMP), Column(DELETED, BOOL))

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The columns that have each annotation, such as `@time`. An annotation that no column has is left out."""
        single = {"@time": self.time, "@id": self.id, "@arrived": self.arrived}
        single |= {"@changed": self.changed, "@deleted": self.deleted}
        roles = {"@key": self.key} if self.key else {}
        return roles | {role: (name,) for role, name in single.items() if name}


@dataclass(frozen=True)
class Window:
    """The stretch of time before a request whose events a feature counts. Its start moves a whole step at a time.

    The exact window of `last` has a step of one microsecond.
    """

    length: int
    step: int

    @property
    def steps(self) -> int:
        """The length in steps, rounded up."""
        return -(-self.length // self.step)

    def start(self, time: int) -> int:
        """Returns the first instant of the window, for a request at `time`."""
        return (time - self.length) // self.step * self.step

    def __str__(self) -> str:
        length = format_duration(self.length)
        if self.step in (1, default_step(self.length)):
            return length
        return f"{length} step {format_duration(self.step)}"


@dataclass(frozen=True)
class Feature:
    """One aggregate of a view, over a window or, if it has none, over all of history."""

    name: str
    type: Type
    aggregate: str
    argument: Expr | None
    where: Expr | None
    window: Window | None
    inclusive: bool = False
    """Whether it sees the events at the request's very time, too."""
    parameter: int | float | tuple[float, ...] | None = None
    """The value of the aggregate's parameter: a count, a duration, or shares."""

    @property
    def canonical_form(self) -> list[object]:
        """What the feature computes, as it goes into fingerprints. Its name and `inclusive` are not part of it."""
        window = [self.window.length, self.window.step] if self.window else None
        form: list[object] = [self.aggregate, canonical(self.argument), canonical(self.where), window]
        if self.parameter is not None:
            form.append(self.parameter)
        return form

    @property
    def columns(self) -> set[str]:
        """The names of the source's columns that its argument and its condition read."""
        expressions = [expr for expr in (self.argument, self.where) if expr]
        return {str(leaf.value) for expr in expressions for leaf in expr.leaves("column")}


@dataclass(frozen=True)
class Key:
    """One of a view's keys: its name in a request, and the source column that it is read from."""

    name: str
    type: Type
    column: str


@dataclass(frozen=True)
class View:
    """The features that are computed from one source, for each value of some keys."""

    name: str
    source: str
    entities: tuple[str, ...]
    keys: tuple[Key, ...]
    features: tuple[Feature, ...]

    def feature(self, name: str) -> Feature:
        """Returns the feature with that name, or raises NotFoundError."""
        return _find(self.features, name, "feature")

    @property
    def inclusive(self) -> bool:
        """Whether its features see the events at the request's very time. They all agree on that."""
        return self.features[0].inclusive

    @cached_property
    def version(self) -> str:
        """A hash of what the view means. Layout of the text, order of features and entity names play no part."""
        keys = [[key.column, str(key.type)] for key in self.keys]
        by_name = sorted(self.features, key=lambda feature: feature.name)
        features = [[feature.name, *feature.canonical_form] for feature in by_name]
        form = [self.source, keys, features]
        if self.inclusive:
            form.append("inclusive")
        return fingerprint(form)


@dataclass(frozen=True)
class Lookup:
    """One reading of a view by a service, under its own name or an alias, with a request column for each key."""

    name: str
    view: str
    columns: tuple[str, ...]
    features: tuple[str, ...]


@dataclass(frozen=True)
class Service:
    """What a model asks for: the columns of a request, the views that it reads, and the outputs in their order."""

    name: str
    keys: tuple[Column, ...]
    inputs: tuple[Column, ...]
    lookups: tuple[Lookup, ...]
    outputs: tuple[Output, ...]

    @property
    def request(self) -> tuple[Column, ...]:
        """Every column that a request or a spine must have."""
        return tuple(dict.fromkeys(self.keys + self.inputs))


METRICS = ("cosine", "dot", "l2")
"""The ways in which an index can compare vectors. The first is the default."""


@dataclass(frozen=True)
class Index:
    """Makes a vector feature searchable. It is kept apart from its view, whose rows do not depend on it."""

    name: str
    view: str
    feature: str
    metric: str


@dataclass(frozen=True)
class About:
    """What annotations say of a declaration. It is kept apart, so that it can change nothing that runs."""

    kind: str
    name: str
    description: str = ""
    owner: str = ""
    tags: tuple[str, ...] = ()
    members: tuple[tuple[str, str], ...] = ()
    """The name and the description of each of its columns, features, inputs and outputs that has one."""


@dataclass(frozen=True)
class Plan:
    """All the declarations of a project. They are sorted by name, so the order of files and blocks makes no difference.

    The methods that find a declaration by its name raise NotFoundError if there is none.
    """

    entities: tuple[Entity, ...] = ()
    sources: tuple[Source, ...] = ()
    views: tuple[View, ...] = ()
    services: tuple[Service, ...] = ()
    abouts: tuple[About, ...] = ()
    indexes: tuple[Index, ...] = ()

    def about(self, item: "Declaration") -> About:
        """Returns what annotations say of a declaration, which is an empty About if it has none."""
        node = node_of(item)
        for about in self.abouts:
            if about.kind == node.kind and about.name == node.name:
                return about
        return About(node.kind, node.name)

    def source(self, name: str) -> Source:
        return _find(self.sources, name, "source")

    def view(self, name: str) -> View:
        return _find(self.views, name, "view")

    def service(self, name: str) -> Service:
        return _find(self.services, name, "service")

    def index(self, name: str) -> Index:
        return _find(self.indexes, name, "index", "indexes")

    def source_of(self, view: View) -> Source:
        """Returns the source whose events a view aggregates."""
        return self.source(view.source)

    def views_fed_by(self, source: str) -> list[View]:
        """Returns the views whose rows can change when this source gets events."""
        touched = self.graph.touched_by(Node("source", source))
        return [view for view in self.views if node_of(view) in touched]

    def views_read_by(self, service: Service) -> list[View]:
        """Returns the views that a service looks up. It may be one of the plan's, or one made for a request."""
        return [self.view(node.name) for node in _inputs_of(service)]

    def sources_read_by(self, service: Service) -> list[Source]:
        """Returns the sources of the views that a service looks up, each once."""
        return list(dict.fromkeys(map(self.source_of, self.views_read_by(service))))

    @cached_property
    def graph(self) -> Graph:
        """The graph of which declarations read which."""
        return Graph({node_of(item): _inputs_of(item) for item in self._items})

    @property
    def declarations(self) -> "dict[Node, Declaration]":
        """Every declaration, each after all that it reads."""
        by_node = {node_of(item): item for item in self._items}
        return {node: by_node[node] for node in self.graph.in_order()}

    @property
    def _items(self) -> "tuple[Declaration, ...]":
        return (*self.entities, *self.sources, *self.views, *self.services, *self.indexes)


Declaration = Entity | Source | View | Service | Index


def node_of(item: Declaration) -> Node:
    """Returns a declaration's node in the graph of its plan."""
    return Node(type(item).__name__.lower(), item.name)


def _inputs_of(item: Declaration) -> list[Node]:
    """Returns what a declaration reads, each once. These are all the edges of a plan's graph."""
    match item:
        case View():
            inputs = [Node("source", item.source), *(Node("entity", name) for name in item.entities)]
        case Service():
            inputs = [Node("view", lookup.view) for lookup in item.lookups]
        case Index():
            inputs = [Node("view", item.view)]
        case Entity() | Source():
            inputs = []
    return list(dict.fromkeys(inputs))


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Item = TypeVar("_Item", bound=_Named)


def _find(items: Iterable[_Item], name: str, kind: str, plural: str = "") -> _Item:
    for item in items:
        if item.name == name:
            return item
    hint = suggest(str(name), [item.name for item in items], plural or f"{kind}s")
    raise NotFoundError(f"the applied plan has no {kind} `{name}`", f"{hint} (a new one needs `featurectl apply`)")
