"""Reads the values of a file, however they are spelled, by rewriting them as the plain text that `convert` takes.

A column that is plain already goes straight through. The first value whose meaning depends on a convention starts a
survey of the whole file, so that no convention is taken from its first rows alone.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurectl.compiler.plan import Column
from featurectl.compiler.types import BOOL, FLOAT, INT, STRING, TIMESTAMP
from featurectl.errors import InputError
from featurectl.kernels.columns import flags, known_in
from featurectl.kernels.convert import Converted, Problem, Raw, convert, in_bulk, python_values
from featurectl.offline.readers.base import Batch, Reader
from featurectl.offline.readers.style import MARKS, ORDERS
from featurectl.offline.spelling import clocks, dates, evidence, numbers
from featurectl.offline.spelling.evidence import COMMA, POINT, Seen, Tally

_TRUE, _FALSE = "y on wahr vrai verdadero verdadeiro vero waar", "n off falsch faux falso onwaar"
_BOOLS = dict.fromkeys(_TRUE.split(), "true") | dict.fromkeys(_FALSE.split(), "false")
_ADVICE = {
    r"is not UTF-8 text$": "; name the file's encoding with `--encoding`",
    r"could be|too large for epoch": ", or have its unit named with `--epoch`",
}
BLANKS = r"(?i:#?n/?a|none|nil|null|missing|-+|\?|\.|\\N)"
"""What people write for no value. Only `--null` makes it one."""
Batches = Callable[[], Iterator[tuple[Batch, Mapping[str, Raw]]]]


class Spelling:
    def __init__(self, reader: Reader, columns: Sequence[Column], batches: Batches, keep_text: bool = False) -> None:
        """`batches` reads the file from its start. `convert` must be given each of them, in order."""
        self._reader, self._style, self._batches, self._keep_text = reader, reader.style, batches, keep_text
        self._columns = [column for column in columns if column.type in (INT, FLOAT, TIMESTAMP)]
        self._tallies: dict[str, Tally] | None = None
        self._settled: dict[str, int] = {}
        for column in self._columns:
            told, choices = (self._style.date_order, ORDERS) if _is_time(column) else (self._style.decimal, MARKS)
            self._settled |= {column.name: choices.index(told)} if told else {}
        self._batch = -1
        self.texts: dict[str, pa.Array] = {}
        """If `keep_text`, the plain text of those of the last batch's columns that were not plain."""

    def convert(self, raw: Mapping[str, Raw], columns: Sequence[Column]) -> Converted:
        self._batch, self.texts = self._batch + 1, {}
        plain = {column.name: self._plain(column, raw[column.name]) for column in columns}
        spelled = {c.name: self._readings(c, raw[c.name]) for c in columns if plain[c.name] is None}
        if any(self._is_in_doubt(c, *spelled[c.name][1:]) for c in self._columns if c.name in spelled):
            self._survey()
        typed, problems = {}, dict[int, Problem]()
        for column in columns:
            name = column.name
            if plain[name] is None or self._is_comma(column):
                typed[name], found = self._read(column, *(spelled.get(name) or self._readings(column, raw[name])))
                problems = found | problems
            else:
                typed[name] = plain[name]
            if column.type == STRING and not self._batch:
                self._check_spaces(name, typed[name])
        return typed, problems

    def _is_comma(self, column: Column) -> bool:
        return not _is_time(column) and self._settled.get(column.name) == COMMA

    def _plain(self, column: Column, raw: Raw) -> pa.Array | None:
        if (self._style.zone or self._style.epoch) if _is_time(column) else self._is_comma(column):
            return None
        if self._reader.separator == ";" and column.type in (INT, FLOAT) and column.name not in self._settled:
            text = raw if getattr(raw, "type", None) == pa.binary() else text_of(raw, False)[1]
            has_decimals = pc.match_substring_regex(text[:1_000], r"\.(\d\d?|\d{4,})$").true_count
            if not has_decimals and pc.match_substring(text, ".").true_count:
                return None
        return in_bulk(raw, column.type)

    def _readings(self, column: Column, raw: Raw) -> tuple[Raw, pa.Array, list[pa.Array]]:
        """The values, those of them that are text, and that text in plain form under each convention."""
        if _is_time(column) and self._style.epoch:
            raw = clocks.from_epoch(raw, self._style.epoch)
        if column.type == STRING and self._reader.is_sheet:
            raw = list(map(_cell_text, raw))
        if column.type not in (INT, FLOAT, TIMESTAMP, BOOL):
            return raw, pa.nulls(len(raw), pa.string()), []
        raw, text = text_of(raw, _is_time(column))
        if column.type == BOOL:
            words = pc.index_in(pc.ascii_lower(text), pa.array(list(_BOOLS)))
            return raw, text, [pa.array(list(_BOOLS.values())).take(words)]
        if not _is_time(column):
            return raw, text, numbers.readings(text)
        is_plain = in_bulk(text, TIMESTAMP) is not None
        return raw, text, [text] * len(ORDERS) if is_plain else dates.readings(text, self._style)

    def _is_in_doubt(self, column: Column, text: pa.Array, readings: list[pa.Array]) -> bool:
        if column.name in self._settled:
            return False
        forms = evidence.tally_into({}, text, readings, self._batch)
        # Points alone need no survey: a decimal comma further on will start one.
        has_commas = any(form.mark == "," for form in forms)
        return bool(forms) and (_is_time(column) or has_commas or evidence.fitting(forms, len(MARKS)) != [POINT])

    def _survey(self) -> None:
        columns, position = [c for c in self._columns if c.name not in self._settled], self._reader.position
        tallies = self._tallies = {column.name: {} for column in columns}
        for number, (_, raw) in enumerate(self._batches()):
            for column in columns:
                evidence.tally_into(tallies[column.name], *self._readings(column, raw[column.name])[1:], number)
        self._reader.position, separator = position, self._reader.separator
        for column in columns:
            tally = tallies[column.name]
            file = [form for c in columns if _is_time(c) == _is_time(column) for form in tallies[c.name]]
            if _is_time(column):
                found = evidence.settle_order(tally, file, separator)
            else:
                found = evidence.settle_decimal(tally, file, separator, column.type == INT)
                if found == COMMA and any(seen.batch < self._batch for seen in tally.values()):
                    found = None  # Some have been read with a point already.
            if found is None:
                raise self._refusal(column, tally)
            self._settled[column.name] = found

    def _refusal(self, column: Column, tally: Tally) -> InputError:
        choices = ORDERS if _is_time(column) else MARKS
        what = "order of day, month and year" if _is_time(column) else "decimal mark"
        form = next((form for form in tally if form.is_ambiguous), next(iter(tally)))
        seen, flags_ = tally[form], [one for one, meaning in zip(choices, form.meanings, strict=True) if meaning]
        if pair := evidence.witnesses(tally, len(choices)):
            first, seen = sorted(pair, key=lambda one: (one.batch, one.row))
            reason, flags_ = f"does not have the same {what} as {first.value!r} above it", list(choices[:2])
        else:
            readings = self._readings(column, [seen.value])[2]
            meanings = dict.fromkeys(one[0].as_py().partition("T")[0] for one in readings if one[0].is_valid)
            reason = f"could be {' or '.join(meanings)}, and the rest of the file does not settle its {what}"
        flag = "--date-order" if _is_time(column) else "--decimal"
        return InputError(self._placed(column, seen, reason), "pass " + " or ".join(f"`{flag} {f}`" for f in flags_))

    def _placed(self, column: Column, seen: Seen, reason: str) -> str:
        [(batch, _)] = islice(self._batches(), seen.batch, seen.batch + 1)
        problem = Problem(column.name, seen.value, reason)
        return next(str(bad) for bad in batch.locate({seen.row: problem}) if bad.problem is problem)

    def _read(
        self, column: Column, raw: Raw, text: pa.Array, readings: list[pa.Array]
    ) -> tuple[pa.Array, dict[int, Problem]]:
        name, given, reasons, plain = column.name, raw, {}, text
        if readings:
            chosen = readings[self._settled.get(name, 0)]
            is_other = np.any([known_in(one) for one in readings], axis=0) & ~known_in(chosen)
            reasons = dict.fromkeys(np.flatnonzero(is_other).tolist(), self._misfit(column) if is_other.any() else "")
            plain, raw = pc.coalesce(chosen, text), _merged(raw, text, chosen)
        if _is_time(column) and self._reader.is_sheet:
            self._check_swaps(name, given, text, readings)
        array, problems = convert(name, raw, column.type)
        is_changed = np.full(len(array), bool(self._style.epoch))
        if _is_time(column) and self._style.zone:
            is_local = clocks.without_zone(raw, plain)
            array, unclear = clocks.localized(array, is_local, self._style)
            reasons, is_changed = unclear | reasons, is_changed | is_local
        if self._keep_text and readings:
            self.texts[name] = _time_text(array, text, plain, is_changed) if _is_time(column) else plain
        shown = {row: _shown(given[row]) for row in (*problems, *reasons) if text[row].is_valid}
        problems = {row: _advised(replace(one, value=shown.get(row, one.value))) for row, one in problems.items()}
        return array, problems | {row: Problem(name, shown.get(row, raw[row]), why) for row, why in reasons.items()}

    def _misfit(self, column: Column) -> str:
        convention, is_told = self._settled.get(column.name, 0), column.name not in (self._tallies or ())
        if _is_time(column):
            what, flag = f"a date in the order {ORDERS[convention]}", "`--date-order`"
        else:
            what, flag = f"a number with a decimal {('point', 'comma')[convention]}", "`--decimal`"
        return f"is not {what}, as " + (f"{flag} says" if is_told else f"the others are: {flag} names the right one")

    def _check_swaps(self, name: str, cells: Raw, text: pa.Array, readings: list[pa.Array]) -> None:
        """A spreadsheet that expects the month first takes 03/04 for the 4th of March, and leaves 13/04 as text."""
        days = [cell.day for cell in cells if isinstance(cell, date)]
        if days and max(days) <= 12 and evidence.tally_into({}, text, readings, self._batch):
            self._reader.warn(f": some of `{name}` is text, so the rest may have their day and month swapped")

    def _check_spaces(self, name: str, array: pa.Array) -> None:
        some = array[:1_000]
        if self._reader.separator and len(padded := some.filter(pc.not_equal(some, pc.utf8_trim(some, " ")))):
            self._reader.warn(f": the spaces around {padded[0].as_py()[:80]!r} in `{name}` are kept as part of it")


def _is_time(column: Column) -> bool:
    return column.type == TIMESTAMP


def _cell_text(value: Any) -> Any:
    """What was typed, as near as can be told, in a cell that a spreadsheet took for something other than text."""
    if isinstance(value, date):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    return repr(value) if isinstance(value, float) and not value.is_integer() else value


def text_of(raw: Raw, with_ints: bool) -> tuple[Raw, pa.Array]:
    """The values, as a list if only some can be text, and the text among them with no spaces around it."""
    if not isinstance(raw, list):
        raw = raw.dictionary_decode() if pa.types.is_dictionary(raw.type) else raw
        is_text = raw.type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
        if not (is_text or (with_ints and pa.types.is_integer(raw.type))):
            return raw, pa.nulls(len(raw), pa.string())
        try:
            return raw, pc.utf8_trim_whitespace(raw.cast(pa.string()))
        except pa.ArrowInvalid:
            raw = python_values(raw)
    texts = [str(v) if with_ints and type(v) is int else _shown(v) if isinstance(v, str | bytes) else None for v in raw]
    valid = [text and text.encode(errors="replace") for text in texts]
    return raw, pc.utf8_trim_whitespace(pa.array(valid, pa.string()))


def _merged(raw: Raw, text: pa.Array, plain: pa.Array) -> Raw:
    if plain.null_count == len(plain):
        return raw
    if isinstance(raw, list):
        return [old if new is None else new for old, new in zip(raw, plain.to_pylist(), strict=True)]
    return pc.coalesce(plain, text)


def _time_text(array: pa.Array, text: pa.Array, plain: pa.Array, is_changed: Any) -> pa.Array:
    is_changed = is_changed | flags(pc.not_equal(*(pc.replace_substring(one, " ", "T") for one in (text, plain))))
    written = pc.replace_substring(array.cast(pa.timestamp("us")).cast(pa.string()), " ", "T")
    return pc.if_else(is_changed, pc.replace_substring_regex(written, r"(\d)(?:\.0+)?$", r"\1Z"), text)


def _shown(value: Any) -> Any:
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _advised(problem: Problem) -> Problem:
    advice = next((text for pattern, text in _ADVICE.items() if re.search(pattern, problem.reason)), "")
    if isinstance(problem.value, str) and re.fullmatch(BLANKS, problem.value):
        advice = "; if it stands for no value, name it with `--null`"
    elif "is not a time" in problem.reason and re.search(r"\d:\d\d.* [A-Z]{3,5}\b", str(problem.value)):
        advice = "; for a zone's short name to be read, name that zone with `--timezone`"
    return replace(problem, reason=problem.reason + advice)
