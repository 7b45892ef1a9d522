"""Finds and reads the `.feat` files of a project."""

import codecs
import os
from pathlib import Path

from featurectl.dsl.diagnostics import File
from featurectl.errors import InputError, NotFoundError


def find_files(root: Path) -> list[Path]:
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if name.endswith(".feat") and not name.startswith(".")]
    return sorted(found)


def read_files(root: Path) -> list[File]:
    paths = find_files(root)
    if not paths:
        raise NotFoundError(
            f"there are no .feat files in {root}", "run `featurectl init` to start a project, or name one with `-C DIR`"
        )
    return [_read(path, path.relative_to(root).as_posix()) for path in paths]


def _read(path: Path, shown: str) -> File:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{shown}: {error.strerror}", "make the file readable, or remove it") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown}:{line}: this is not UTF-8 text", "save the file as UTF-8") from None
    return File(shown, text.replace("\r\n", "\n").replace("\r", "\n"))
