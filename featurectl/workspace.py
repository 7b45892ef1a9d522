"""A project folder: its settings, and the locks and scratch space under `.featurectl/`."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from featurectl.errors import NotFoundError
from featurectl.settings import STATE_FOLDER, load_settings, sqlite_path


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        if not self.root.is_dir():
            raise NotFoundError(f"{root} is not a folder", "name the folder that holds the project's .feat files")
        self.settings = load_settings(self.root)

    def folder(self, name: str) -> Path:
        path = self.root / STATE_FOLDER / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def database_url(self, url: str) -> str:
        """The URL for SQLAlchemy, with a SQLite file's path made absolute and its folder in place."""
        path = sqlite_path(url, self.root)
        if path is None:
            return url
        from sqlalchemy import URL

        path.parent.mkdir(parents=True, exist_ok=True)
        return URL.create("sqlite", database=str(path), query={"timeout": "60"}).render_as_string()

    def lock(self, name: str) -> FileLock:
        """Keeps writers on this machine from wasting each other's work. The system frees it if its holder dies.

        Correctness never rests on it: the registry, the log and the online store each commit by compare-and-swap.
        """
        return FileLock(self.folder("locks") / f"{name}.lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder, removed on exit. Those that killed processes left behind are removed first."""
        parent = self.folder("scratch")
        with self.lock("scratch"):
            for old in parent.iterdir():
                with suppress(Timeout, OSError), FileLock(old / "owner.lock", timeout=0):
                    shutil.rmtree(old)
            folder = Path(tempfile.mkdtemp(dir=parent))
            owner = FileLock(folder / "owner.lock", thread_local=False)
            owner.acquire()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            owner.release()
