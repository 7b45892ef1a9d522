"""Parses one file, and resumes after each syntax error so that one run reports them all."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, cast

from lark import Lark, Token, Tree, UnexpectedToken
from lark.exceptions import VisitError
from lark.lark import PostLex

from featurectl.dsl.builder import Builder, span_of
from featurectl.dsl.diagnostics import MOST_ERRORS, CompileError, Diagnostic, Fault, File, Span
from featurectl.dsl.syntax import Declaration, Expr
from featurectl.errors import closest

RESERVED = frozenset(
    ["and", "or", "not", "in", "is", "if", "then", "else", "null", "true", "false", "where", "over", "step", "as"]
)
MAX_BRACKETS = 200
OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")
_KINDS = ("entity", "source", "view", "service", "index", "test")
_SHAPES = {
    "entity": "entity NAME { COLUMN: TYPE }",
    "source": "source NAME { COLUMN: TYPE  COLUMN: timestamp @time }",
    "view": "view NAME from SOURCE by ENTITY { NAME = AGGREGATE(X) where CONDITION over 1h }",
    "service": "service NAME { input NAME: TYPE  use VIEW.*  NAME = EXPRESSION }",
    "index": "index NAME on VIEW.FEATURE { metric = cosine }",
    "test": 'test "NAME" { given SOURCE { COLUMN = VALUE }  at "TIME"  expect SERVICE(KEY = VALUE) { NAME = VALUE } }',
}
_STRAYS = {
    '"': 'close the string with `"` on the same line',
    "'": 'strings take double quotes: "like this"',
    "`": "close the column name with a backtick on the same line",
    ";": "remove it: nothing ends a statement",
    "&": "write `and`",
    "|": "write `or`",
    "!": "write `not`, or `!=`",
}


@dataclass
class Parsed:
    declarations: list[Declaration] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)
    """Names of declarations that did not parse. A reference to one is not a second error."""


class _KeepStrays(PostLex):
    """Lark would drop STRAY from the lexer, because no rule uses it."""

    always_accept = ("STRAY",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


@cache
def _lark(positions: bool = False, start: str = "start") -> Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(
        grammar,
        start=start,
        parser="lalr",
        lexer="basic",
        postlex=_KeepStrays(),
        maybe_placeholders=True,
        propagate_positions=positions,
    )


def parse(file: File) -> Parsed:
    parsed = Parsed()
    for tokens in _split(_tokens(file)):
        found = _parse_declaration(file, tokens, parsed.declarations)
        if found:
            parsed.diagnostics += found
            parsed.broken.update(map(str, tokens[1:2]))
        if len(parsed.diagnostics) >= MOST_ERRORS:
            raise CompileError(parsed.diagnostics)
    return parsed


def _tokens(file: File) -> list[Token]:
    """Text that would take long to report on is refused here, with one error."""
    tokens, strays, depth = [], [], 0
    for token in _lark().lex(file.text):
        tokens.append(token)
        strays += [token] * (token.type == "STRAY")
        depth = max(0, depth + (token in OPENERS) - (token in CLOSERS))
        if len(strays) > MOST_ERRORS:
            raise CompileError([_stray(file, strays[0])])
        if depth > MAX_BRACKETS:
            message = f"these brackets are nested more than {MAX_BRACKETS} deep"
            raise CompileError([Diagnostic(span_of(file, token), message, "close some, or split the expression")])
    return tokens


def _stray(file: File, token: Token) -> Diagnostic:
    hint = _STRAYS.get(token, "remove it, or put the column name that holds it in backticks")
    return Diagnostic(span_of(file, token), f"unexpected character {str(token)!r}", hint)


def parse_expression(file: File) -> Expr:
    """Of a text that is one expression and nothing else. Its first fault is raised."""
    try:
        expression: Any = Builder(file).transform(_lark(start="expr").parse(file.text))
    except VisitError as error:
        raise error.orig_exc from None
    except UnexpectedToken as error:
        token = error.token
        if token.type == "$END":
            end = Span(file, len(file.text), len(file.text))
            raise Fault(end, "the expression is not finished", "add the missing value or bracket") from None
        hint = _STRAYS.get(token, "to compare, write `==`" if token == "=" else "write one such as `VIEW.FEATURE > 0`")
        raise Fault(span_of(file, token), f"unexpected `{token:.80}`", hint) from None
    return cast(Expr, expression)


def with_positions(file: File) -> tuple[list[Token], Tree[Token]]:
    """For the formatter: the tokens and the tree of a file that has no syntax error."""
    return list(_lark(True).lex(file.text)), _lark(True).parse(file.text)


def _split(tokens: list[Token]) -> list[list[Token]]:
    """Cuts at each block's end, and at each header, which shows where a closing brace was forgotten."""
    pieces: list[list[Token]] = []
    depth = 0
    for index, token in enumerate(tokens):
        after = tokens[index + 1 : index + 4]
        header = [t.type for t in after[:2]] == ["STRING", "LBRACE"] if token == "test" else _is_header(after)
        is_over = pieces and pieces[-1][-1] == "}" and (depth <= 0 or pieces[-1][0] != "test")
        if not pieces or is_over or (token in _KINDS and header):
            pieces.append([])
            depth = 0
        depth += (token == "{") - (token == "}")
        pieces[-1].append(token)
    return pieces


def _is_header(after: list[Token]) -> bool:
    is_named = len(after) == 3 and after[0].type == "NAME"
    return is_named and after[1] in ("{", "from", "on") and after[2].type not in _AFTER_NAME


_AFTER_NAME = ("EQUAL", "COLON", "DOT")


def _parse_declaration(file: File, tokens: list[Token], into: list[Declaration]) -> list[Diagnostic]:
    found: list[Diagnostic] = []
    body = tokens.index("{") + 1 if "{" in tokens else len(tokens)  # type: ignore[arg-type]
    position = body
    while True:
        attempt = tokens[:body] + tokens[position:]
        parser = _lark().parse_interactive()
        fed = 0
        try:
            for token in attempt:
                parser.feed_token(token)
                fed += 1
            tree = parser.feed_token(Token("$END", ""))
        except UnexpectedToken as error:
            found.append(_describe(file, attempt, fed, error.expected))
            following = _next_statement(tokens, max(position + 1, position + fed - body))
            if fed < body or following is None or tokens[0] == "test" or len(found) >= MOST_ERRORS:
                return found
            position = following
            continue
        try:
            into += [] if found else Builder(file).transform(tree)
        except VisitError as error:
            if not isinstance(error.orig_exc, Fault):
                raise
            found.append(error.orig_exc.diagnostic)
        return found


def _next_statement(tokens: list[Token], start: int) -> int | None:
    for index in range(start, len(tokens) - 1):
        token = tokens[index]
        opens = token in ("use", "input") or (token.type == "NAME" and tokens[index + 1] in ("=", ":"))
        if opens and token.line != tokens[index - 1].line:
            return index
    return None


def _describe(file: File, tokens: list[Token], index: int, expected: set[str]) -> Diagnostic:
    kind = str(tokens[0])
    shape = f"the form is `{_SHAPES[kind]}`" if kind in _SHAPES else ""
    if index == len(tokens):
        return Diagnostic(span_of(file, tokens[-1]), f"this {kind} is not finished", f"close it with `}}`; {shape}")
    token, previous = tokens[index], tokens[index - 1]
    if index == 0:
        match = closest(token, _KINDS)
        hint = (
            f"did you mean `{match}`?"
            if match
            else "a file holds `entity`, `source`, `view`, `service`, `index` and `test` blocks"
        )
        return Diagnostic(span_of(file, token), f"expected a declaration, found `{token}`", hint)
    if token.type == "STRAY":
        return _stray(file, token)
    if kind == "test" and token.type in ("PLUS", "STAR", "SLASH", "PERCENT"):
        return Diagnostic(span_of(file, token), "a test's values are constants", "write the result")
    if token in RESERVED and "NAME" in expected and tokens[index + 1 : index + 2] in (["="], [":"], ["{"]):
        hint = f"choose another name; a column can keep this one in backticks: `{token}`"
        return Diagnostic(span_of(file, token), f"`{token}` is a reserved word", hint)
    # A misspelt keyword reads as the name of the next statement, so the parser stops one token after it.
    words = {"view": ("where", "over", "step"), "service": ("use", "input", "as", "with")}.get(kind, ())
    if "EQUAL" in expected and previous.type == "NAME" and (match := closest(previous, words)):
        return Diagnostic(span_of(file, previous), f"unexpected `{previous}`", f"did you mean `{match}`?")
    if token == "=" and "COMPARE" in expected:
        if token.line == previous.line and tokens[index - 2].line != previous.line:
            message = f"the expression is not finished after `{tokens[index - 2]}`"
            return Diagnostic(span_of(file, tokens[index - 2]), message, "add the missing value or bracket")
        return Diagnostic(span_of(file, token), "unexpected `=` in an expression", "to compare, write `==`")
    return Diagnostic(span_of(file, token), f"expected {_spell(expected)}, found `{token}`", shape)


def _spell(expected: set[str]) -> str:
    if {"NAME", "NUMBER", "IF"} <= expected:
        return "an expression"
    if "DURATION" in expected:
        return "a duration such as `1h`"
    if {"STRING", "NUMBER"} <= expected and "NAME" not in expected:
        return "a value"
    if "GIVEN" in expected and "NAME" not in expected:
        return "`given`, `at`, `expect` or `}`"
    if {"COMMA", "RSQB"} <= expected:
        return "`,` or `]`"
    choices = ["a name"] if "NAME" in expected else []
    choices += [text for name, text in (("STRING", "a string"), ("NUMBER", "a number")) if name in expected]
    marks = sorted(
        terminal.pattern.value
        for terminal in _lark().terminals
        if terminal.name in expected and terminal.pattern.type == "str"
    )
    # An operator, or a word that may be a name, can follow in so many places that listing it is no help.
    telling = [mark for mark in marks if re.fullmatch(r"[(){}\]:=,.]|then|else|null", mark)]
    choices += [f"`{mark}`" for mark in (telling if choices else telling or marks)]
    return " or ".join(choices)
