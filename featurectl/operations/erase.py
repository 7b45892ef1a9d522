"""`erase`: removes an entity's events and its logged requests, and reports the models that still have its key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.fingerprints import columns_of
from featurectl.compiler.plan import Feature, Plan, Service
from featurectl.compiler.types import STRING
from featurectl.eventlog.duck import connect
from featurectl.eventlog.removal import Match, purge, remove_rows
from featurectl.inference_hooks import artifacts
from featurectl.inference_hooks.artifacts import Artifacts, read_json
from featurectl.inference_hooks.distributions import Distribution
from featurectl.inference_hooks.encoding import Encoding
from featurectl.monitoring.stored import existing
from featurectl.operations.erase_events import Erased, Subject, erase_events
from featurectl.project import Project
from featurectl.registry.models import ModelVersion


def erase(project: Project, entity: str, key: Mapping[str, Any], announce: Callable[[str], None]) -> Erased:
    """Erases one entity. `announce` is told of each view that is built again."""
    subject = Subject(project, entity, key)
    result = erase_events(project, subject, announce)
    # The feature log comes last, because until the rows were corrected, other entities' lookups could log the key.
    matches = _matches_by_service(subject)
    with connect(project.workspace) as duck:
        for service, its_matches in matches.items():
            for table in existing(project, service) if its_matches else ():
                result.logged_rows += remove_rows(duck, project.logs, table, its_matches).events
                purge(project.logs, table)
    for model in project.models.versions():
        folder = Artifacts(project.workspace).folder(model)
        if model.service and _has_in_vocabulary(model, folder, matches.get(model.service, ())):
            result.remains.append(f"The key, in the vocabulary of {model}. Retrain it, and delete {folder}.")
    result.remains.append(
        "Requests that a server has yet to log, and your own files, training sets and models' weights."
    )
    return result


def _matches_by_service(subject: Subject) -> dict[str, list[Match]]:
    """Returns what picks out the entity's rows in each service's log, under every plan that there has been."""
    by_service: dict[str, list[Match]] = {}
    for plan in subject.plans:
        for service in plan.services:
            known = by_service.setdefault(service.name, [])
            for match in (*_requests_for(subject, plan, service), *_answers_with_key(subject, plan, service)):
                if match not in known:
                    known.append(match)
    return by_service


def _requests_for(subject: Subject, plan: Plan, service: Service) -> Iterator[Match]:
    """Yields matches for the requests that name the entity, as a key or as an input."""
    key = subject.key_in(plan)
    for lookup in service.lookups:
        view = plan.view(lookup.view)
        if subject.owns(plan, view):
            pairs = zip(view.keys, lookup.columns, strict=True)
            yield {column: key[one.name] for one, column in pairs if one.name in key}
    if key.keys() <= {column.name for column in service.inputs if column not in service.keys}:
        yield key


def _answers_with_key(subject: Subject, plan: Plan, service: Service) -> Iterator[Match]:
    """Yields matches for the answers that have the entity's key as a value, as another entity's `last_k` may."""
    key = subject.key_in(plan)
    if len(key) != 1:
        return
    [value] = key.values()
    holders = set()
    for lookup in service.lookups:
        view = plan.view(lookup.view)
        key_columns = {name for match in subject.matches(plan, plan.source_of(view)) for name in match}
        for feature in map(view.feature, lookup.features):
            if _gives_values_of(feature, key_columns):
                holders.add(f"{lookup.name}.{feature.name}")
    columns = columns_of(service)
    for output in service.outputs:
        output_type = columns[output.name].type
        reads_holder = any(leaf.value in holders for leaf in output.expr.leaves("feature"))
        can_pass_it_on = output.expr.op in ("feature", "get") or STRING in (output_type, output_type.item)
        if reads_holder and can_pass_it_on:
            yield {output.name: value}


def _gives_values_of(feature: Feature, columns: set[str]) -> bool:
    """Tells whether a feature can give the very values of one of these columns, and not only a number made of them."""
    gives_values = feature.type.item or AGGREGATES[feature.aggregate].ordered or feature.type == STRING
    if not gives_values or not feature.argument:
        return False
    return any(leaf.value in columns for leaf in feature.argument.leaves("column"))


def _has_in_vocabulary(model: ModelVersion, folder: Path, matches: Sequence[Match]) -> bool:
    """Tells whether a matched value is among a model's categories, its maps' keys, or the values in its profile."""
    matched = [(name, value) for match in matches for name, value in match.items() if name in model.features]
    if not matched:
        return False
    encoding = read_json(folder / artifacts.ENCODING, Encoding)
    profile = read_json(folder / artifacts.PROFILE, dict[str, Distribution])
    encoded: dict[str, Sequence[object]] = {category.name: category.values for category in encoding.categories}
    encoded |= {number.name: number.keys for number in encoding.numbers if number.keys}
    for name, value in matched:
        profiled = profile[name].values if name in profile else ()
        if value.as_py() in (*encoded.get(name, ()), *profiled):
            return True
    return False
