"""What to tell the user about a value that is refused, or that is read but may not be what was meant."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.kernels.columns import flags
from featurectl.kernels.convert import Problem
from featurectl.offline.readers.base import Reader

BLANKS = r"(?i:#?n/?a|<na>|nat|none|nil|null|\(null\)|missing|-+|\?|\.|\\N)"
"""What people write for no value. Only `--null` makes it one."""
ROUNDED = r"^\d[.,]\d{1,5}E\+(09|[12]\d)$"
_WAS_ROUNDED = "looks rounded by a spreadsheet: export it again with all its digits"
# A pattern in the reason, a pattern for the whole value, and the advice. The first that fits is given.
_ADVICE = [
    ("", BLANKS + r"|#[A-Z/0]+[!?]|0000-00-00.*", "; if it stands for no value, name it with `--null`"),
    ("is not UTF-8 text$", ".*", "; name the file's encoding with `--encoding`"),
    (
        "could be|is not a time",
        r"[2-5]\d{4}([.,]\d+)?",
        "; if it is a spreadsheet's count of days, pass `--epoch excel`",
    ),
    ("could be|too large for epoch", ".*", "; `--epoch` names the unit of a number"),
    (
        "is not a time",
        r".*\d:\d\d.* [A-Z]{3,5}\b.*",
        "; for a zone's short name to be read, name that zone with `--timezone`",
    ),
    (
        "is not a float|is not an int",
        r".*\d ?%",
        "; a percentage is not read, as it could be meant with or without its hundredths",
    ),
]
_HAS_POINT = "is kept as text, so it does not match the same number without `.0`"
_ODD_TEXT = {
    ROUNDED: _WAS_ROUNDED,
    r"^'\d+$": "is kept with its apostrophe",
    r"^(\\N|#N/A|#REF!|#VALUE!)$": "is kept as text; if it stands for no value, name it with `--null`",
}


def advised(problem: Problem) -> Problem:
    value = "" if problem.value is None else str(problem.value).strip()[:200]
    found = (text for why, what, text in _ADVICE if re.search(why, problem.reason) and re.fullmatch(what, value, re.S))
    return replace(problem, reason=problem.reason + next(found, ""))


def rounded(text: pa.Array) -> dict[int, str]:
    """Excel saves a long number as it shows it: 1.70671E+12, which as a time is up to three hours out."""
    if not pc.match_substring(text, "E+").true_count:
        return {}
    return dict.fromkeys(np.flatnonzero(flags(pc.match_substring_regex(text, ROUNDED))).tolist(), _WAS_ROUNDED)


def odd_text(reader: Reader, name: str, array: pa.Array) -> bool:
    """Warns of text that would silently fail to match as a key. Returns whether there was any."""
    padded = array.filter(pc.or_(pc.starts_with(array, " "), pc.ends_with(array, " ")))
    if len(padded):
        reader.warn(f": the spaces around {padded[0].as_py()[:80]!r} in `{name}` are kept as part of it")
        return True
    some = array[:1_000]
    is_floats = not pc.match_substring_regex(some, r"^(\d+\.0)?$").false_count  # As pandas has ints with gaps.
    for pattern, reason in ({r"\.0$": _HAS_POINT} if is_floats else _ODD_TEXT).items():
        if len(odd := some.filter(pc.match_substring_regex(some, pattern))):
            reader.warn(f": {odd[0].as_py()[:80]!r} in `{name}` {reason}")
            return True
    return False
