"""The syntax tree: what was written and where. No name is resolved and no type is known yet."""

from dataclasses import dataclass

from featurectl.dsl.diagnostics import Span


@dataclass(frozen=True)
class Name:
    text: str
    span: Span


@dataclass(frozen=True)
class Literal:
    value: bool | int | float | str | None
    span: Span


@dataclass(frozen=True)
class FeatureRef:
    view: Name
    feature: Name
    span: Span


@dataclass(frozen=True)
class Call:
    """A function, an aggregate or an operator, applied."""

    function: Name
    args: tuple["Expr", ...]
    span: Span


@dataclass(frozen=True)
class Duration:
    text: str
    span: Span


@dataclass(frozen=True)
class Listed:
    """A list of constants, or a map with its keys and values in turn."""

    items: tuple["Literal | Listed", ...]
    span: Span
    is_map: bool = False


Expr = Name | Literal | FeatureRef | Call | Duration | Listed


@dataclass(frozen=True)
class Annotation:
    name: Name
    args: tuple[Literal, ...]


Notes = tuple[Annotation, ...]


@dataclass(frozen=True)
class TypeName:
    name: Name
    size: Literal | None


@dataclass(frozen=True)
class Column:
    name: Name
    type: TypeName
    notes: Notes


@dataclass(frozen=True)
class Derived:
    name: Name
    value: Expr
    notes: Notes


@dataclass(frozen=True)
class Entity:
    name: Name
    notes: Notes
    keys: tuple[Column, ...]


@dataclass(frozen=True)
class Origin:
    system: Name
    address: Literal


@dataclass(frozen=True)
class Source:
    name: Name
    origin: Origin | None
    notes: Notes
    columns: tuple[Column, ...]
    computed: tuple[Derived, ...]


@dataclass(frozen=True)
class By:
    entity: Name
    columns: tuple[Name, ...] | None


@dataclass(frozen=True)
class Window:
    length: Name
    step: Name | None


@dataclass(frozen=True)
class Feature:
    name: Name
    value: Expr
    where: Expr | None
    windows: tuple[Window, ...]
    suffixed: bool
    notes: Notes


@dataclass(frozen=True)
class View:
    name: Name
    source: Name
    by: tuple[By, ...]
    features: tuple[Feature, ...]
    inclusive: bool
    notes: Notes


@dataclass(frozen=True)
class Selection:
    view: Name
    feature: Name | None


@dataclass(frozen=True)
class Use:
    selections: tuple[Selection, ...]
    alias: Name | None
    renames: tuple[tuple[Name, Name], ...] = ()


@dataclass(frozen=True)
class Service:
    name: Name
    inputs: tuple[Column, ...]
    outputs: tuple[Use | Derived, ...]
    notes: Notes = ()


@dataclass(frozen=True)
class Index:
    name: Name
    on: FeatureRef
    notes: Notes
    options: tuple[Derived, ...]


Record = tuple[tuple[Name | FeatureRef, Literal | Listed], ...]


@dataclass(frozen=True)
class Given:
    source: Name
    events: tuple[Record, ...]


@dataclass(frozen=True)
class Expect:
    target: Name
    request: Record
    values: Record


@dataclass(frozen=True)
class Test:
    name: Name
    steps: tuple[Given | Literal | Expect, ...]
    """A literal is the time of the expectations after it."""


Declaration = Entity | Source | View | Service | Index | Test
