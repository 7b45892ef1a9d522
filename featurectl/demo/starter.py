"""The small project that `featurectl init` writes. Its data is made up."""

from importlib import resources
from pathlib import Path

from featurectl.errors import InputError
from featurectl.settings import STATE_FOLDER

_FILES = ("features.feat", "purchases.csv", "spine.csv")
NEXT_STEPS = [
    "featurectl test",
    "featurectl apply",
    "featurectl ingest purchases purchases.csv",
    "featurectl join checkout spine.csv --time asked_at -o training.csv",
    "featurectl materialize",
    "featurectl get checkout user_id=u1 basket=30 --at 2025-03-08",
]


def write_starter(folder: Path) -> list[str]:
    for taken in [*sorted(folder.glob("*.feat")), *(folder / name for name in _FILES)]:
        if taken.exists():
            raise InputError(
                f"{taken} already exists, so nothing was written", "name a new folder: `featurectl init DIR`"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        (folder / name).write_bytes(resources.files(__package__).joinpath("starter_files", name).read_bytes())
    if (folder / ".gitignore").exists():
        return list(_FILES)
    (folder / ".gitignore").write_text(f"{STATE_FOLDER}/\n")
    return [*_FILES, ".gitignore"]
