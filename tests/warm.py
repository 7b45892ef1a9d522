"""Imported by the process that victims are forked from, so that each need not load the libraries and kernels."""

import importlib

from featurectl.compiler.aggregates.sums import FLOATS
from featurectl.kernels.sweep import sweeper

for module in ("featurectl.lifecycle.upkeep", "featurectl.registry.feast", "pyiceberg.io.pyarrow", "pandas", "redis"):
    importlib.import_module(module)
sweeper(FLOATS)
