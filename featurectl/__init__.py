"""featurectl: write a feature once, and get the same value in training and serving."""

from typing import TYPE_CHECKING, Any

from featurectl.dsl.diagnostics import CompileError
from featurectl.errors import ConflictError, FeaturectlError, InputError, NotFoundError, StoreError

if TYPE_CHECKING:
    from featurectl.store import FeatureStore

__all__ = [
    "CompileError",
    "ConflictError",
    "FeatureStore",
    "FeaturectlError",
    "InputError",
    "NotFoundError",
    "StoreError",
]


def __getattr__(name: str) -> Any:
    if name == "FeatureStore":
        from featurectl.store import FeatureStore

        return FeatureStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
