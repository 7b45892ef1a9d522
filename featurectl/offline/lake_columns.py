"""Which fields of a user's Iceberg table hold a source's columns."""

from pyiceberg import types as iceberg
from pyiceberg.schema import Schema

from featurectl.compiler.plan import Source
from featurectl.errors import InputError, suggest

_INTS = iceberg.IntegerType, iceberg.LongType
_FLOATS = iceberg.FloatType, iceberg.DoubleType
_TIMES = iceberg.TimestampType, iceberg.TimestamptzType, iceberg.TimestampNanoType, iceberg.TimestamptzNanoType
# Text and epoch numbers are read as they are in a file, and a value that does not fit is found then.
_READ_AS: dict[str, tuple[type, ...]] = {
    "bool": (iceberg.BooleanType,),
    "int": (*_INTS, iceberg.DecimalType),
    "float": (*_INTS, *_FLOATS, iceberg.DecimalType),
    "string": (*_INTS, iceberg.StringType, iceberg.UUIDType),
    "timestamp": (*_TIMES, iceberg.DateType, iceberg.StringType, iceberg.LongType),
}


def _kinds(type_: iceberg.IcebergType) -> list[str]:
    if isinstance(type_, iceberg.ListType):
        return ["vector"] * isinstance(type_.element_type, (*_INTS, *_FLOATS))
    return [kind for kind, types in _READ_AS.items() if isinstance(type_, types)]


def fields_of(schema: Schema, source: Source) -> dict[str, iceberg.NestedField]:
    """By column. A nested one has the field that its path starts with."""
    fields, paths, found = {field.name: field for field in schema.fields}, dict(source.paths), {}
    for column in source.columns:
        name, *steps = paths[column.name].split(".") if column.name in paths else [column.name]
        where = f"source `{source.name}`: table {source.table}"
        if name not in fields:
            raise InputError(f"{where} has no column `{name}`", suggest(name, fields, "columns"))
        found[column.name] = field = fields[name]
        while steps and isinstance(field.field_type, iceberg.StructType):
            inner, step = {one.name: one for one in field.field_type.fields}, steps.pop(0)
            if step not in inner:
                raise InputError(f"{where} has no field `{paths[column.name]}`", suggest(step, inner, "fields"))
            field = inner[step]
        fitting = _kinds(field.field_type)
        if not steps and column.type.kind not in fitting:
            hint = f"declare it as {fitting[0]}" if fitting else "leave that column out"
            raise InputError(f"{where} has `{column.name}` as {field.field_type}, which is no {column.type}", hint)
    return found
