"""Makes one Parquet file of several, without touching their pages.

A file is a magic word, row groups, and a footer in Thrift's compact protocol that says where they are. So row groups
can be laid end to end, under one footer with their new places.
"""

import io
from collections.abc import Sequence
from typing import Any

MAGIC = b"PAR1"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# Field numbers in parquet.thrift: of the file, a row group, a column chunk, and that chunk's metadata.
_ROWS, _ROW_GROUPS = 3, 4
_CHUNKS, _GROUP_OFFSETS, _ORDINAL = 1, (5,), 7
_METADATA, _CHUNK_OFFSETS = 3, (2,)
_PAGE_OFFSETS = (9, 10, 11)
_Struct = dict[int, list[Any]]
"""Each field's kind and value, by its number."""


def split(file: memoryview) -> tuple[memoryview, bytes]:
    """Its row groups, and its footer. It must have no page index and no Bloom filter."""
    footer = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
    return file[len(MAGIC) : footer], bytes(file[footer:-8])


def joined(footers: Sequence[bytes], places: Sequence[int]) -> bytes:
    """The end of a file, in which the row groups of each footer start at that place."""
    files: list[_Struct] = [_read(io.BytesIO(footer), _STRUCT) for footer in footers]
    groups = []
    for file, place in zip(files, places, strict=True):
        for group in file[_ROW_GROUPS][1][1]:
            group.pop(_ORDINAL, None)
            _move(group, _GROUP_OFFSETS, place)
            for chunk in group[_CHUNKS][1][1]:
                _move(chunk, _CHUNK_OFFSETS, place)
                _move(chunk[_METADATA][1], _PAGE_OFFSETS, place)
            groups.append(group)
    whole = {_ROWS: [_I64, sum(file[_ROWS][1] for file in files)], _ROW_GROUPS: [_LIST, (_STRUCT, groups)]}
    footer = _spelled(_STRUCT, files[0] | whole)
    return footer + len(footer).to_bytes(4, "little") + MAGIC


def _move(struct: _Struct, fields: Sequence[int], place: int) -> None:
    for number in fields:
        if number in struct and struct[number][1]:  # 0 stands for none.
            struct[number][1] += place - len(MAGIC)


def _read(data: io.BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _read_count(data)
        return zigzag >> 1 ^ -(zigzag & 1)
    if kind in (_LIST, _SET):
        size, item = divmod(data.read(1)[0], 16)
        return item, [_read(data, item) for _ in range(_read_count(data) if size == 15 else size)]
    if kind != _STRUCT:
        return data.read(_read_count(data) if kind == _BINARY else 8 if kind == _DOUBLE else 1)
    struct: _Struct = {}
    number = 0
    while header := data.read(1)[0]:
        gap, kind = divmod(header, 16)
        number = number + gap if gap else _read(data, _I16)
        struct[number] = [kind, b"" if kind in (_TRUE, _FALSE) else _read(data, kind)]
    return struct


def _read_count(data: io.BytesIO) -> int:
    count = shift = 0
    while (byte := data.read(1)[0]) > 127:
        count, shift = count | (byte & 127) << shift, shift + 7
    return count | byte << shift


def _spelled(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _count(value << 1 ^ value >> 63)
    if kind in (_LIST, _SET):
        item, items = value
        header = bytes([min(len(items), 15) << 4 | item]) + _count(len(items)) * (len(items) >= 15)
        return header + b"".join(_spelled(item, one) for one in items)
    if kind != _STRUCT:
        return _count(len(value)) * (kind == _BINARY) + bytes(value)
    out, previous = bytearray(), 0
    for number, (kind, inner) in value.items():
        gap, previous = number - previous, number
        out += bytes([gap << 4 | kind]) if 0 < gap < 16 else bytes([kind]) + _spelled(_I16, number)
        out += _spelled(kind, inner)
    return bytes(out) + b"\0"


def _count(count: int) -> bytes:
    return bytes([count]) if count < 128 else bytes([count & 127 | 128]) + _count(count >> 7)
