"""The aggregates. Each module here lists its own in `AGGREGATES`; `contract.py` says what one must define."""

import importlib
import pkgutil

from featurectl.compiler.aggregates.contract import Aggregate, Form
from featurectl.compiler.plan import Feature
from featurectl.compiler.types import NULL

AGGREGATES: dict[str, Aggregate] = {
    aggregate.name: aggregate
    for module in pkgutil.iter_modules(__path__)
    for aggregate in getattr(importlib.import_module(f"{__name__}.{module.name}"), "AGGREGATES", [])
}


def form_of(feature: Feature) -> Form:
    return AGGREGATES[feature.aggregate].form(feature.argument.type if feature.argument else NULL, feature.parameter)
