"""A model version's files. They are kept in the warehouse under their digest, and run from a local cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import TypeAdapter

from featurectl.errors import StoreError, newer_format
from featurectl.registry.models import ModelVersion
from featurectl.workspace import Workspace

FORMAT = 1
ENCODING, PROFILE, GRAPH, TEXT = "encoding.json", "profile.json", "graph.json", "text.json"
WEIGHTS, SAMPLE = "model.safetensors", "sample.safetensors"
_Stored = TypeVar("_Stored")


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps({"format": FORMAT, "content": TypeAdapter(type(content)).dump_python(content)}))


def read_json(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise newer_format(f"the model file {path}", stored["format"])
        return TypeAdapter(kind).validate_python(stored["content"])
    except (OSError, ValueError, KeyError, TypeError):
        raise damaged(path) from None


def damaged(path: Path) -> StoreError:
    hint = "check the setting `warehouse`, restore the files, or register the model again"
    return StoreError(f"a model's files are missing or damaged: {path}", hint)


class Artifacts:
    def __init__(self, workspace: Workspace) -> None:
        self._store = workspace.warehouse / f"{workspace.settings.project}.models"
        self._cache = workspace.root / Path(workspace.settings.model_cache).expanduser()

    def folder(self, model: ModelVersion) -> Path:
        return self._store / model.artifact

    def keep(self, draft: Path) -> str:
        """Returns the digest of that folder's files, once they are all on disk in the warehouse."""
        digest = _digest(draft)
        if _digest(self._store / digest) != digest:
            shutil.rmtree(self._store / digest, ignore_errors=True)
            with _publishing(draft, self._store / digest):
                pass
        return digest

    def cached(self, model: ModelVersion) -> Path:
        """The first call on a machine copies the files, and checks them against their digest."""
        kept, copy = self.folder(model), self._cache / model.artifact
        if not copy.is_dir():
            with _publishing(kept, copy) as draft:
                if _digest(draft) != model.artifact:
                    raise damaged(kept)
        return copy

    @property
    def compiled(self) -> Path:
        return self._cache / "compiled"


@contextmanager
def _publishing(source: Path, target: Path) -> Iterator[Path]:
    """Yields a copy of the files, which then appears as `target` all at once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as parent:
        draft = Path(parent) / "files"
        draft.mkdir()
        for file in source.glob("*"):
            with shutil.copyfile(file, draft / file.name).open("rb") as written:
                os.fsync(written.fileno())
        yield draft
        with suppress(OSError):  # Another process has put the same files there.
            draft.rename(target)
    if not target.is_dir():
        raise damaged(target)


def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for path in sorted(folder.glob("*")):
        with path.open("rb") as file:
            total.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]
