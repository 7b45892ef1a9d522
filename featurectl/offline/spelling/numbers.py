"""Numbers as people write them: `1.234,5`, `1,234.5`, `1 234`, `(12.50)`."""

import pyarrow as pa
import pyarrow.compute as pc

from featurectl.offline.readers.style import MARKS

GAPS = "\u00a0\u202f\u2009'\u2019"
"""What may stand between thousands, besides a space and the mark that is not the decimal one."""


def grouped(mark: str, gaps: str) -> str:
    """A pattern for a whole number in groups of thousands, or in India's lakhs."""
    other = "," if mark == "." else "."
    thousands = [rf"[1-9]\d{{0,2}}([{between}]\d{{3}})+" for between in (other, gaps)]
    return "|".join(thousands + [r"[1-9]\d?(,\d\d)+,\d{3}"] * (mark == "."))


def readings(text: pa.Array) -> list[pa.Array]:
    """For each decimal mark, the plain text of each number, or null if it is not one with that mark."""
    if pc.match_substring_regex(text, "^[(\u2212]|-$").true_count:
        text = pc.replace_substring_regex(text, "^(?:\\((\\d.*)\\)|\u2212(.*)|(\\d.*)-)$", r"-\1\2\3")
    return [pc.if_else(pc.match_substring_regex(text, _pattern(mark)), plain(text, mark), None) for mark in MARKS]


def plain(text: pa.Array, mark: str) -> pa.Array:
    text = pc.replace_substring(text, "," if mark == "." else ".", "")
    if pc.match_substring_regex(text, f"[ {GAPS}]").true_count:
        text = pc.replace_substring_regex(text, f"[ {GAPS}]", "")
    return text if mark == "." else pc.replace_substring(text, ",", ".")


def _pattern(mark: str) -> str:
    return rf"^[+-]?(({grouped(mark, ' ' + GAPS)})([{mark}]\d+)?|(\d+|\d*[{mark}]\d+)([eE][+-]?\d+)?)$"
