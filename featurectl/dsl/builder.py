"""Turns a Lark tree into the syntax tree. One method per grammar rule."""

import json
from dataclasses import replace
from typing import Any

from lark import Token
from lark.visitors import Transformer_NonRecursive, v_args

from featurectl.dsl import syntax
from featurectl.dsl.diagnostics import Fault, File, Span
from featurectl.dsl.syntax import Call, Expr, Literal, Name, Notes

_With = tuple[Name, tuple[tuple[Name, Name], ...]]


def span_of(file: File, token: Token) -> Span:
    return Span(file, token.start_pos or 0, token.end_pos or 0)


@v_args(inline=True)
class Builder(Transformer_NonRecursive[Token, tuple[syntax.Declaration, ...]]):
    def __init__(self, file: File) -> None:
        super().__init__(visit_tokens=False)
        self._file = file

    def _items(self, *items: Any) -> tuple[Any, ...]:
        return items

    start = by_list = column_names = selections = rename = arguments = parameters = _items
    notes = strings = record = field = _items

    def name(self, token: Token) -> Name:
        return Name(str(token), span_of(self._file, token))

    duration = name

    def annotation(self, token: Token, args: tuple[Literal, ...] | None, _last: Token | None) -> syntax.Annotation:
        return syntax.Annotation(self.name(token), args or ())

    def quoted(self, token: Token) -> Name:
        return Name(token[1:-1], span_of(self._file, token))

    def entity(self, name: Name, notes: Notes, *keys: syntax.Column) -> syntax.Entity:
        return syntax.Entity(name, notes, keys)

    def source(
        self, name: Name, origin: syntax.Origin | None, notes: Notes, *members: syntax.Column | syntax.Derived
    ) -> syntax.Source:
        columns = tuple(member for member in members if isinstance(member, syntax.Column))
        return syntax.Source(name, origin, notes, columns, tuple(m for m in members if isinstance(m, syntax.Derived)))

    def origin(self, system: Name, address: Literal) -> syntax.Origin:
        return syntax.Origin(system, address)

    def column(self, name: Name, type_: syntax.TypeName, notes: Notes) -> syntax.Column:
        return syntax.Column(name, type_, notes)

    input = column

    def type(self, name: Name, size: Literal | None) -> syntax.TypeName:
        return syntax.TypeName(name, size)

    def view(
        self,
        name: Name,
        source: Name,
        by: tuple[syntax.By, ...],
        inclusive: object,
        notes: Notes,
        *features: syntax.Feature,
    ) -> syntax.View:
        return syntax.View(name, source, by, features, inclusive is not None, notes)

    def by(self, entity: Name, columns: tuple[Name, ...] | None) -> syntax.By:
        return syntax.By(entity, columns)

    def feature(
        self,
        name: Name,
        value: Expr,
        where: Expr | None,
        over: tuple[tuple[syntax.Window, ...], bool] | None,
        notes: Notes,
    ) -> syntax.Feature:
        return syntax.Feature(name, value, where, *(over or ((), False)), notes)

    def one_window(self, window: syntax.Window) -> tuple[tuple[syntax.Window, ...], bool]:
        return (window,), False

    def many_windows(self, *windows: syntax.Window) -> tuple[tuple[syntax.Window, ...], bool]:
        return windows, True

    def window(self, length: Name, step: Name | None) -> syntax.Window:
        return syntax.Window(length, step)

    def service(
        self, name: Name, notes: Notes, *items: syntax.Column | syntax.Use | syntax.Derived | _With
    ) -> syntax.Service:
        merged: list[syntax.Column | syntax.Use | syntax.Derived] = []
        for item in items:
            if not isinstance(item, tuple):
                merged.append(item)
            elif merged and isinstance(use := merged[-1], syntax.Use) and use.alias and not use.renames:
                merged[-1] = replace(use, renames=item[1])
            else:
                raise Fault(item[0].span, "`with` needs an alias", "write `use VIEW.* as ALIAS with KEY = COLUMN`")
        inputs = tuple(item for item in merged if isinstance(item, syntax.Column))
        return syntax.Service(
            name, inputs, tuple(item for item in merged if not isinstance(item, syntax.Column)), notes
        )

    def use(self, selections: tuple[syntax.Selection, ...], alias: Name | None) -> syntax.Use:
        return syntax.Use(selections, alias)

    def selection(self, view: Name, feature: Name) -> syntax.Selection:
        return syntax.Selection(view, feature)

    def all_features(self, view: Name, _star: Token) -> syntax.Selection:
        return syntax.Selection(view, None)

    def renames(self, keyword: Token, *renames: tuple[Name, Name]) -> _With:
        return self.name(keyword), renames

    def derived(self, name: Name, value: Expr, notes: Notes) -> syntax.Derived:
        return syntax.Derived(name, value, notes)

    def index(self, name: Name, on: syntax.FeatureRef, notes: Notes, *options: syntax.Derived) -> syntax.Index:
        return syntax.Index(name, on, notes, options)

    def test(self, title: Literal, *steps: syntax.Given | Literal | syntax.Expect) -> syntax.Test:
        return syntax.Test(Name(str(title.value), title.span), steps)

    def given(self, source: Name, *events: syntax.Record) -> syntax.Given:
        return syntax.Given(source, events)

    def instant(self, time: Literal) -> Literal:
        return time

    def expect(self, target: Name, request: syntax.Record | None, values: syntax.Record) -> syntax.Expect:
        return syntax.Expect(target, request or (), values)

    def request(self, *items: Any) -> syntax.Record:
        return items[:-1]

    def listed(self, first: Token, *items: Any) -> syntax.Listed:
        return syntax.Listed(items[:-1], span_of(self._file, first).to(span_of(self._file, items[-1])), first == "{")

    mapped = listed

    def length(self, token: Token) -> syntax.Duration:
        return syntax.Duration(str(token), span_of(self._file, token))

    def binary(self, left: Expr, operator: Token, right: Expr) -> Call:
        return Call(self.name(operator), (left, right), left.span.to(right.span))

    def unary(self, operator: Token, operand: Expr) -> Expr:
        name = self.name(operator)
        span = name.span.to(operand.span)
        if operator == "not":
            return Call(name, (operand,), span)
        # Folded here because the smallest int has no positive twin to negate.
        if (
            isinstance(operand, Literal)
            and isinstance(value := operand.value, int | float)
            and not isinstance(value, bool)
        ):
            return Literal(-value, span)
        return Call(replace(name, text="unary -"), (operand,), span)

    def is_null(self, operand: Expr, negated: Token | None, last: Token) -> Call:
        return self._test("is null", (operand,), negated, last)

    def is_in(self, operand: Expr, negated: Token | None, choices: tuple[Expr, ...], last: Token) -> Call:
        return self._test("in", (operand, *choices), negated, last)

    def _test(self, operator: str, args: tuple[Expr, ...], negated: Token | None, last: Token) -> Call:
        span = args[0].span.to(span_of(self._file, last))
        test = Call(Name(operator, span), args, span)
        return Call(self.name(negated), (test,), span) if negated else test

    def conditional(self, keyword: Token, *args: Expr) -> Call:
        name = self.name(keyword)
        return Call(name, args, name.span.to(args[-1].span))

    def call(self, function: Name, args: tuple[Expr, ...] | None, last: Token) -> Call:
        return Call(function, args or (), function.span.to(span_of(self._file, last)))

    def feature_ref(self, view: Name, feature: Name) -> syntax.FeatureRef:
        return syntax.FeatureRef(view, feature, view.span.to(feature.span))

    def constant(self, token: Token) -> Literal:
        return Literal({"true": True, "false": False, "null": None}[token], span_of(self._file, token))

    def number(self, token: Token) -> Literal:
        # Python refuses to parse thousands of digits as an int; as a float the binder refuses it, with a span.
        return Literal(int(token) if token.isdigit() and len(token) < 400 else float(token), span_of(self._file, token))

    def string(self, token: Token) -> Literal:
        span = span_of(self._file, token)
        try:
            value: str = json.loads(token, strict=False)
            value.encode()
        except ValueError:
            hint = r"the escapes are those of JSON, such as \" \\ \n \t and \u00e9"
            raise Fault(span, "this string has an escape that means nothing", hint) from None
        return Literal(value, span)
