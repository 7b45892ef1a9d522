"""The encodings that Windows saves text in: UTF-8, UTF-16, and Windows-1252."""

import codecs
import re
from collections.abc import Iterable

from featurectl.errors import InputError

_WIDE = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([^\0]\0){3}": "utf-16-le",
    rb"(\0[^\0]){3}": "utf-16-be",
}
_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][A-Za-z\x80-\xff]{0,20}")
_HIGH = bytes(range(128, 256))
# Western text has a few accents among plain letters. Other scripts come in runs, or put symbols inside words.
_RUN = re.compile(rb"[\x80-\xff]{3,}|(?:[\x82-\x8f\x98\x99][\x40-\xfc]){2,}")
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[a-z][\xa1\xa5\xb3\xb9\xbe\xbf][a-z]")


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte order mark or by the zeros among the first letters."""
    return next((encoding for mark, encoding in _WIDE.items() if re.match(mark, start)), None)


def decoded(data: bytes, shown: str) -> str:
    """A small file's text, with a newline at the end of each line."""
    encoding, hint = wide_encoding(data) or "utf-8-sig", "save the file as UTF-8"
    if encoding == "utf-8-sig" and not is_utf8(data) and not data.startswith(codecs.BOM_UTF8):
        encoding = encoding if western_word(shown, [data], hint) is None else "cp1252"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown}:{line}: this is not UTF-8 text", hint) from None


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def western_word(shown: str, pieces: Iterable[bytes], hint: str) -> str | None:
    """A word with an accent, if the whole file is Windows-1252. None if any of its lines is UTF-8 beyond ASCII."""
    word, high, in_runs, is_foreign = b"", 0, 0, False
    for piece in pieces:
        lines = [line for line in piece.splitlines() if not line.isascii()]
        if any(map(is_utf8, lines)):
            return None
        text = b"\n".join(lines)
        word = word or b"".join(_WORD.findall(b"".join(lines[:1]))[:1])
        high += len(text) - len(text.translate(None, _HIGH))
        in_runs += sum(map(len, _RUN.findall(text)))
        is_foreign = is_foreign or bool(_NOT_WESTERN.search(text))
    if is_foreign or 2 * in_runs > high:
        raise InputError(f"{shown} is not UTF-8, and does not look like Windows-1252", hint)
    return word.decode("cp1252")
