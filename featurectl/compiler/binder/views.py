"""Binds views: their keys, aggregates and windows."""

from dataclasses import dataclass, replace

from featurectl.compiler import times
from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.aggregates.contract import Aggregate
from featurectl.compiler.binder.expressions import ExpressionBinder
from featurectl.compiler.binder.scope import AlreadyReported, Faults, Names, check_name
from featurectl.compiler.binder.sources import BoundSource
from featurectl.compiler.functions import FUNCTIONS
from featurectl.compiler.plan import Entity, Expr, Feature, Key, View, Window
from featurectl.compiler.types import NULL
from featurectl.dsl import syntax
from featurectl.dsl.diagnostics import Fault
from featurectl.errors import closest, suggest

_OTHER_SPELLINGS = {"mean": "avg", "average": "avg", "std": "stddev", "var": "variance", "total": "sum"}


@dataclass(frozen=True)
class BoundView:
    view: View
    features: Names[Feature]


def bind_view(node: syntax.View, entities: Names[Entity], sources: Names[BoundSource], faults: Faults) -> BoundView:
    source = sources.resolve(node.source)
    keys: dict[str, Key] = {}
    for by in node.by:
        with faults:
            for key in _bind_keys(by, entities.resolve(by.entity), source):
                if keys.setdefault(key.name, key) != key:
                    hint = f"declare a second entity whose key has another name than `{key.name}`"
                    raise Fault(by.entity.span, f"this view has the key `{key.name}` twice", hint)

    def resolve(name: syntax.Name | syntax.FeatureRef) -> Expr:
        if isinstance(name, syntax.FeatureRef):
            raise Fault(name.span, "a view reads only its source's columns", "combine features in a service")
        column = source.columns.resolve(name)
        return Expr("column", column.type, value=column.name)

    features: Names[Feature] = Names("feature", "features", f"view `{node.name.text}`")
    for feature in node.features:
        with faults:
            _bind_feature(feature, features, ExpressionBinder(resolve, False, faults), faults)
    if not node.features:
        raise Fault(
            node.name.span, f"view `{node.name.text}` has no features", "add one, such as `n = count() over 1d`"
        )
    by_names = tuple(dict.fromkeys(by.entity.text for by in node.by))
    bound = tuple(replace(feature, inclusive=node.inclusive) for feature in features.bound.values())
    view = View(node.name.text, node.source.text, by_names, tuple(keys.values()), bound)
    return BoundView(view, features)


def _bind_keys(by: syntax.By, entity: Entity, source: BoundSource) -> list[Key]:
    wanted = ", ".join(key.name for key in entity.keys)
    if by.columns is not None and len(by.columns) != len(entity.keys):
        message = f"entity `{entity.name}` has {len(entity.keys)} key column(s), but {len(by.columns)} are given"
        raise Fault(by.entity.span.to(by.columns[-1].span), message, f"name one column for each of: {wanted}")
    keys = []
    for key, name in zip(
        entity.keys, by.columns or [syntax.Name(k.name, by.entity.span) for k in entity.keys], strict=True
    ):
        if by.columns is None and key.name not in source.columns.declared:
            guess = closest(key.name, source.columns.declared) or "COLUMN"
            message = f"source `{source.source.name}` has no column `{key.name}`, the key of `{entity.name}`"
            raise Fault(name.span, message, f"name the column that holds it: `by {entity.name}({guess})`")
        column = source.columns.resolve(name)
        if column.type != key.type:
            message = f"the key `{key.name}` has type {key.type}, but the column `{column.name}` has type {column.type}"
            raise Fault(name.span, message, "declare both with the same type")
        keys.append(Key(key.name, key.type, column.name))
    return keys


def _bind_feature(node: syntax.Feature, into: Names[Feature], binder: ExpressionBinder, faults: Faults) -> None:
    windows: dict[str, syntax.Window | None] = {}
    for written in node.windows or [None]:
        name = node.name
        if written and node.suffixed:
            name = syntax.Name(f"{name.text}_{written.length.text}", written.length.span)
        into.declare(name)
        windows[name.text] = written
    check_name(syntax.Name(name.text, node.name.span))

    where = None
    with faults:
        where = binder.condition(node.where) if node.where else None
    aggregate, argument = _bind_aggregate(node.value, binder)
    form = aggregate.form(argument.type if argument else NULL)
    for text, written in windows.items():
        with faults:
            window = _bind_window(written, aggregate, exact=form.state.time_slot is not None) if written else None
            into.bound[text] = Feature(text, form.result, aggregate.name, argument, where, window)
    if node.where and not where:
        raise AlreadyReported


def _bind_aggregate(node: syntax.Expr, binder: ExpressionBinder) -> tuple[Aggregate, Expr | None]:
    if not isinstance(node, syntax.Call) or node.function.text in FUNCTIONS:
        hint = "write one, such as `sum(x)` or `last(x)`; arithmetic on features belongs in a service"
        raise Fault(node.span, "a view's feature must be a single aggregate", hint)
    name = node.function.text
    if name not in AGGREGATES:
        hint = suggest(_OTHER_SPELLINGS.get(name, name), AGGREGATES, "aggregates")
        raise Fault(node.function.span, f"unknown aggregate `{name}`", hint)
    aggregate = AGGREGATES[name]
    if not aggregate.needs_argument <= len(node.args) <= 1:
        raise Fault(node.span, f"`{name}` takes one argument, not {len(node.args)}", f"write `{name}(COLUMN)`")
    if not node.args:
        return aggregate, None
    argument = binder.value(node.args[0])
    if argument.type not in aggregate.accepts:
        message = f"`{name}` needs {aggregate.accepts}, but this has type {argument.type}"
        raise Fault(
            node.args[0].span, message, "use another column, or `count`, `first` or `last`, which take any type"
        )
    return aggregate, argument


def _bind_window(node: syntax.Window, aggregate: Aggregate, exact: bool) -> Window:
    length = _duration(node.length)
    if exact:
        if node.step:
            raise Fault(node.step.span, f"`{aggregate.name}` has an exact window, and takes no step", "remove the step")
        return Window(length, 1)
    step = _duration(node.step) if node.step else times.default_step(length)
    span = node.length.span.to((node.step or node.length).span)
    if step not in times.STEPS:
        hint = f"the steps are {' '.join(map(times.format_duration, times.STEPS))}"
        raise Fault((node.step or node.length).span, f"a step cannot be {times.format_duration(step)}", hint)
    if length > times.MAX_STEPS * step:
        fitting = [times.format_duration(wider) for wider in times.STEPS if length <= times.MAX_STEPS * wider]
        hint = f"use `step {fitting[0]}` or more" if fitting else "shorten it, or leave out `over` for all of history"
        raise Fault(span, f"this window has {-(-length // step):,} steps, and the most is {times.MAX_STEPS:,}", hint)
    return Window(length, step)


def _duration(name: syntax.Name) -> int:
    micros = times.parse_duration(name.text)
    if micros is None:
        hint = "write a whole number and one of s, m, h or d, such as `90m` or `7d`"
        raise Fault(name.span, f"`{name.text}` is not a duration", hint)
    if not 0 < micros <= times.MAX_DURATION:
        hint = f"a duration is from 1s to {times.format_duration(times.MAX_DURATION)}"
        raise Fault(name.span, f"`{name.text}` is out of range", hint)
    return micros
