"""Opens the project in the current folder.

The imports are inside the functions, so that `--help`, `check` and `fmt` do not wait for the engines.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from featurectl.project import Project
    from featurectl.store import FeatureStore


def open_store() -> "FeatureStore":
    """Returns the Python front of the project, through which most commands work."""
    from featurectl.store import FeatureStore

    store = FeatureStore()
    store._project.repair_seconds = math.inf  # A repair ends with the command, so no later try would fare better.
    return store


def open_project() -> "Project":
    """Returns the project itself, for work that `FeatureStore` has no method for."""
    from featurectl.project import Project

    return Project(Path())
