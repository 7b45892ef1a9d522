"""Binds entities and sources."""

import re
from dataclasses import dataclass

from featurectl.compiler.binder.scope import Faults, Names, check_name
from featurectl.compiler.plan import Column, Entity, Source
from featurectl.compiler.types import INT, KEY, MAX_VECTOR_SIZE, SCALARS, STRING, TIMESTAMP, Type
from featurectl.dsl import syntax
from featurectl.dsl.diagnostics import Fault
from featurectl.errors import suggest

_ROLES = {"@time": (TIMESTAMP,), "@id": (STRING, INT), "@arrived": (TIMESTAMP,)}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("str", "text", "varchar"), "string"),
    **dict.fromkeys(("double", "real", "decimal", "number"), "float"),
    **dict.fromkeys(("long", "integer", "bigint"), "int"),
    **dict.fromkeys(("date", "datetime"), "timestamp"),
}
_ADDRESSES = {
    "kafka": (r"[A-Za-z0-9._-]{1,249}", "a topic is up to 249 letters, digits, dots, dashes and underscores"),
    "iceberg": (r"[^.]+(\.[^.]+)+", 'write "NAMESPACE.TABLE"'),
}


@dataclass(frozen=True)
class BoundSource:
    source: Source
    columns: Names[Column]


def bind_type(node: syntax.TypeName) -> Type:
    name = node.name
    if name.text == "vector":
        size = node.size.value if node.size else None
        if not isinstance(size, int) or not 1 <= size <= MAX_VECTOR_SIZE:
            hint = f"write `vector(N)`, with N from 1 to {MAX_VECTOR_SIZE:,}"
            raise Fault((node.size or name).span, "a vector needs a size", hint)
        return Type("vector", size)
    if name.text not in SCALARS:
        hint = suggest(_OTHER_SPELLINGS.get(name.text.lower(), name.text), [*SCALARS, "vector"], "types")
        raise Fault(name.span, f"unknown type `{name.text}`", hint)
    if node.size:
        raise Fault(node.size.span, f"`{name.text}` takes no size", f"write `{name.text}` alone")
    return SCALARS[name.text]


def bind_entity(node: syntax.Entity, faults: Faults) -> Entity:
    if not node.keys:
        raise Fault(node.name.span, f"entity `{node.name.text}` has no key", "add one, such as `user_id: int`")
    keys: Names[Column] = Names("key", "keys")
    for key in node.keys:
        with faults:
            keys.declare(key.name)
            check_name(key.name)
            type_ = bind_type(key.type)
            if type_ not in KEY:
                raise Fault(key.type.name.span, f"a {type_} cannot be a key", f"a key is {KEY}")
            for annotation in key.annotations:
                raise Fault(annotation.span, "a key takes no annotation", f"put `{annotation.text}` in the source")
            keys.bound[key.name.text] = Column(key.name.text, type_)
    return Entity(node.name.text, tuple(keys.resolve(key.name) for key in node.keys))


def bind_source(node: syntax.Source, faults: Faults) -> BoundSource:
    name = node.name.text
    columns: Names[Column] = Names("column", "columns", f"source `{name}`")
    roles: dict[str, str] = {}
    before = len(faults.diagnostics)
    for column in node.columns:
        with faults:
            columns.declare(column.name)
            if column.name.text.startswith("__"):
                raise Fault(column.name.span, "a column's name cannot start with `__`", "those are the log's own")
            bound = columns.bound[column.name.text] = Column(column.name.text, bind_type(column.type))
            for annotation in column.annotations:
                _check_role(annotation, bound, roles)
                roles[annotation.text] = bound.name
    for vector in (column.name for column in columns.bound.values() if column.type.kind == "vector"):
        with faults:
            if span := columns.declared.get(f"{vector}.element"):
                raise Fault(span, f"Iceberg has this name for the numbers in `{vector}`", "rename one of the two")
    with faults:
        if "@time" not in roles and len(faults.diagnostics) == before:
            hint = "mark the column that says when each event happened: `happened_at: timestamp @time`"
            raise Fault(node.name.span, f"source `{name}` has no `@time` column", hint)
    origin: dict[str, str] = {}
    with faults:
        origin = _bind_origin(node.origin) if node.origin else {}
    source = Source(
        name,
        tuple(columns.bound.values()),
        time=roles.get("@time", ""),
        id=roles.get("@id"),
        arrived=roles.get("@arrived"),
        topic=origin.get("kafka"),
        table=origin.get("iceberg"),
    )
    return BoundSource(source, columns)


def _check_role(annotation: syntax.Name, column: Column, taken: dict[str, str]) -> None:
    role = annotation.text
    if role not in _ROLES:
        raise Fault(annotation.span, f"unknown annotation `{role}`", suggest(role, _ROLES, "annotations"))
    if role in taken:
        raise Fault(annotation.span, f"a source has one `{role}` column", f"`{taken[role]}` has it already")
    if column.type not in _ROLES[role]:
        hint = f"declare `{column.name}` as {' or '.join(map(str, _ROLES[role]))}"
        raise Fault(annotation.span, f"a column of type {column.type} cannot be `{role}`", hint)


def _bind_origin(origin: syntax.Origin) -> dict[str, str]:
    system, address = origin.system.text, str(origin.address.value)
    if system not in _ADDRESSES:
        raise Fault(origin.system.span, f"a source cannot come from `{system}`", suggest(system, _ADDRESSES, "choices"))
    pattern, hint = _ADDRESSES[system]
    if not re.fullmatch(pattern, address):
        raise Fault(origin.address.span, f"this is not a name that {system.title()} accepts", hint)
    return {system: address}
