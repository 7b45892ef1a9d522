"""Lays a file out in one way. It changes only spaces, line breaks and optional commas.

Each member of a block gets a line. A line break within a member stays, and so does a blank line between two.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from lark import Token, Tree

from featurectl.dsl.diagnostics import CompileError, File
from featurectl.dsl.grammar import CLOSERS, OPENERS, RESERVED
from featurectl.dsl.parser import parse, with_positions

_VALUES = ("null", "true", "false")


@dataclass
class _Line:
    indent: int = 0
    code: str = ""
    comment: str = ""
    name: str = ""
    """Of a member that starts `NAME =`."""


def format_files(files: Sequence[File]) -> list[str]:
    if diagnostics := [diagnostic for file in files for diagnostic in parse(file).diagnostics]:
        raise CompileError(diagnostics)
    return [_text(_Layout(file).lines) for file in files]


class _Layout:
    def __init__(self, file: File) -> None:
        tokens, tree = with_positions(file)
        self._text, self._end = file.text, 0
        self._fields = {field.meta.start_pos for field in tree.find_data("field")}
        self.lines: list[_Line] = []
        was_short, starts = True, [token.start_pos or 0 for token in tokens]
        for block in tree.children:
            assert isinstance(block, Tree)
            own = tokens[bisect_left(starts, block.meta.start_pos) : bisect_left(starts, block.meta.end_pos)]
            was_short = self._block(block, own, was_short)
        self._gap(len(file.text), 0)

    def _block(self, block: Tree[Token], tokens: list[Token], follows_short: bool) -> bool:
        """Returns whether it is on one line."""
        body = next(index for index, token in enumerate(tokens) if token == "{")
        members = {start for start in _members(block) if start > (tokens[body].start_pos or 0)}
        is_short = len(members) <= 1 and tokens[0].line == tokens[-1].line
        line_starts = {*members, tokens[-1].start_pos}
        kept = [one for one, after in pairwise(tokens) if one != "," or after.start_pos not in line_starts]
        tokens = [*kept, tokens[-1]]
        depth = 0
        for index, token in enumerate(tokens):
            start, is_last = token.start_pos or 0, index == len(tokens) - 1
            opens_line = index == 0 or start in line_starts
            depth -= token in CLOSERS
            indent = 2 * depth + 2 * (depth <= 1 and not opens_line and token not in CLOSERS)
            is_apart = index == 0 and not (is_short and follows_short)
            has_break = self._gap(start, indent + 2 * is_last, opens_line, is_apart)
            if is_last and self.lines[-1] == _Line():
                self.lines.pop()
            if index == 0 or self.lines[-1].comment or (has_break and index > body) or (opens_line and not is_short):
                self.lines.append(_Line(indent))
            line = self.lines[-1]
            if line.code:
                lacks_comma = start in self._fields and tokens[index - 1] not in (",", *OPENERS)
                line.code += "," * lacks_comma + " " * _is_spaced(tokens[max(0, index - 2) : index + 1])
                if token == "=" and tokens[index - 1].start_pos in members and not is_short:
                    line.name = tokens[index - 1]
            line.code += token
            depth, self._end = depth + (token in OPENERS), token.end_pos or 0
        return is_short

    def _gap(self, until: int, indent: int, allowed: bool = True, forced: bool = False) -> bool:
        """Takes the comments up to there, and a blank line if one is `allowed`. Returns whether a line ends."""
        parts = self._text[self._end : until].split("\n")
        comments = [part[part.index("#") :].rstrip() if "#" in part else "" for part in parts]
        if self.lines:
            self.lines[-1].comment = comments.pop(0)
        for comment in [""] * forced + (comments if comments and comments[-1] else comments[:-1]):
            if comment:
                self.lines.append(_Line(indent, comment=comment))
            elif allowed and self.lines and self.lines[-1] != _Line() and not self.lines[-1].code.endswith("{"):
                self.lines.append(_Line())
        return len(parts) > 1


def _members(block: Tree[Token]) -> list[int]:
    """Where each starts. A `with` clause goes with the `use` before it."""
    trees = [child for child in block.children if isinstance(child, Tree) and child.data != "renames"]
    notes = [note for tree in trees if tree.data == "notes" for note in tree.children if isinstance(note, Tree)]
    return [tree.meta.start_pos for tree in (*trees, *notes) if not tree.meta.empty]


def _is_spaced(tokens: list[Token]) -> bool:
    """Whether a space comes before the last of them."""
    *earlier, before, token = tokens
    if token in (",", ")", "]", ":", ".") or before in ("(", "[", ".") or (before, token) == ("{", "}"):
        return False
    if token == "(" and (before.type == "ANNOTATION" or (before.isidentifier() and before not in RESERVED)):
        return False
    return before != "-" or not earlier or _ends_a_value(earlier[0])


def _ends_a_value(token: Token) -> bool:
    if token.isidentifier():
        return token not in RESERVED or token in _VALUES
    return token in CLOSERS or token.type in ("NUMBER", "STRING", "QUOTED", "DURATION")


def _text(lines: list[_Line]) -> str:
    """Within a paragraph, the signs of `NAME =` are put under each other, and so are the comments."""
    paragraphs = []
    for is_blank, group in groupby(lines, lambda line: line == _Line()):
        paragraph = [] if is_blank else list(group)
        longest = max((len(line.name) for line in paragraph), default=0)
        codes = [
            " " * line.indent + (line.name.ljust(longest) + line.code[len(line.name) :] if line.name else line.code)
            for line in paragraph
        ]
        pairs = list(zip(codes, paragraph, strict=True))
        column = max((len(code) + 2 for code, line in pairs if line.code and line.comment), default=0)
        texts = [(code.ljust(column) if line.code and line.comment else code) + line.comment for code, line in pairs]
        paragraphs += ["\n".join(texts) + "\n"] * bool(texts)
    return "\n".join(paragraphs)
