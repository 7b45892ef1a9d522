"""The first half of `erase`, which removes an entity from the sources' logs and the online rows."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from featurectl.compiler import times
from featurectl.compiler.origins import DIRECT
from featurectl.compiler.plan import Entity, Plan, Source, View
from featurectl.eventlog.duck import connect
from featurectl.eventlog.reader import Correction
from featurectl.eventlog.removal import Match, purge, remove_rows
from featurectl.formats.convert import convert_strictly
from featurectl.online.generations import Generations
from featurectl.online.stores.opening import open_store
from featurectl.operations import garbage, materialize
from featurectl.platform.errors import FeaturectlError, InputError, NotFoundError, suggest
from featurectl.project import Project
from featurectl.registry.versions import Applied
from featurectl.streaming import catchup
from featurectl.streaming.stream import Stream


@dataclass
class Erased:
    """What `erase` has removed, and what it could not."""

    events: dict[str, int] = field(default_factory=dict)
    """How many events were removed from each source that was searched."""
    logged_rows: int = 0
    """How many rows were removed from the feature log."""
    rebuilt: list[str] = field(default_factory=list)
    """The views that were built again, and not corrected in place, as those of a streaming source are."""
    remains: list[str] = field(default_factory=list)
    """Where the key may still be, and until when."""


class Subject:
    """The entity to erase, and where any plan so far has had its key."""

    def __init__(self, project: Project, name: str, given: Mapping[str, Any]) -> None:
        self.plans = [project.registry.plan(version) for version in range(1, project.applied().version + 1)]
        """Every plan that has been applied, oldest first."""
        entities = {entity.name: entity for plan in self.plans for entity in plan.entities}
        if name not in entities:
            raise NotFoundError(f"no plan has had an entity `{name}`", suggest(str(name), entities, "entities"))
        self.entity = entities[name]
        """The entity as it was last declared."""
        self.key = _checked_key(self.entity, given)

    def key_in(self, plan: Plan) -> dict[str, pa.Scalar]:
        """Returns the key under the names that its columns had in that plan."""
        for entity in plan.entities:
            if entity.name == self.entity.name and _key_types(entity) == _key_types(self.entity):
                names = [key.name for key in entity.keys]
                if set(names) == self.key.keys():
                    return self.key
                return dict(zip(names, self.key.values(), strict=True))
        return self.key

    def owns(self, plan: Plan, view: View) -> bool:
        """Returns whether the view is keyed by the entity, alone or within an entity that has more keys."""
        names = set(self.key_in(plan))
        if not names <= {key.name for key in view.keys}:
            return False
        if self.entity.name in view.entities:
            return True
        entities = [entity for entity in plan.entities if entity.name in view.entities]
        return any(names < {key.name for key in entity.keys} for entity in entities)

    def matches(self, plan: Plan, source: Source) -> list[Match]:
        """Returns the ways in which an event of the source can be the entity's.

        These are the columns that its views are keyed on, and any columns that have the key's own names.
        """
        key = self.key_in(plan)
        found: list[Match] = []
        for view in plan.views_fed_by(source.name):
            if self.owns(plan, view):
                found.append({part.column: key[part.name] for part in view.keys if part.name in key})
        if self.is_named_in(plan, source) and not self._names_mean_another(plan, source):
            found.append(key)
        return found

    def is_named_in(self, plan: Plan, source: Source) -> bool:
        """Returns whether the source has a column for each of the key's names."""
        return self.key_in(plan).keys() <= {column.name for column in source.columns}

    def _names_mean_another(self, plan: Plan, source: Source) -> bool:
        """Returns whether the source's columns with the key's names are another key.

        That is so when two entities both have a key called `id`, or when `id` is the event's own.
        """
        other_views = [view for view in plan.views_fed_by(source.name) if not self.owns(plan, view)]
        taken = {key.column for view in other_views for key in view.keys}
        if source.id == "id":
            taken.add("id")
        return self.key_in(plan).keys() <= taken


def _key_types(entity: Entity) -> list[str]:
    return sorted(str(key.type) for key in entity.keys)


def _checked_key(entity: Entity, given: Mapping[str, Any]) -> dict[str, pa.Scalar]:
    """Returns the key that the user gave, with each value as its column's type."""
    names = [column.name for column in entity.keys]
    if not isinstance(given, Mapping) or given.keys() != set(names):
        pairs = " ".join(f"{name}=VALUE" for name in names)
        raise InputError(f"that is not the key of entity `{entity.name}`", f"give {pairs}, and nothing else")
    key = {}
    for column in entity.keys:
        values = convert_strictly(column.name, [given[column.name]], column.type, lambda _: "the key")
        key[column.name] = values[0]
    for name, value in key.items():
        if not value.is_valid:
            raise InputError(f"`{name}` is null, which is no entity's key", "give its value")
    return key


def erase_events(project: Project, subject: Subject, announce: Callable[[str], None]) -> Erased:
    """Removes the entity's events from every log that any plan has had, and then its traces from the online stores.

    Other entities' features may have been made from its events too, so those rows are corrected as well.
    """
    result = Erased()
    with project.workspace.turn("online"):
        plan = project.applied().plan
        stream = project.stream_of(*plan.sources)
        sources = {source.name: source for past in (*subject.plans, plan) for source in past.sources}
        matches = _matches_by_source(subject)
        result.remains += _unsearched_sources(subject, plan, matches)
        # The old files are read to correct the rows. They go afterwards, even if that fails.
        with ExitStack() as purges, connect(project.workspace) as duck:
            corrections: dict[str, list[Correction]] = {}
            for source in sources.values():
                if not matches.get(source.name):
                    continue
                result.remains += _catch_up_with_origin(stream if source in plan.sources else None, source)
                if project.logs.revision(source):
                    logged = replace(source, origin=DIRECT) if source.origin.is_external else source  # It once was.
                    events, correction = remove_rows(duck, project.logs, logged, matches[source.name])
                    purges.callback(purge, project.logs, logged)
                    result.events[source.name] = events
                    corrections[source.name] = [correction] if correction else []
            _erase_online(project, corrections, announce, result)
    bad_rows = project.workspace.folder("bad-rows")
    if any(bad_rows.iterdir()):
        result.remains.append(f"Any of its rows that were set aside in {bad_rows}.")
    return result


def _matches_by_source(subject: Subject) -> dict[str, list[Match]]:
    """Returns the matches of every plan so far, each once."""
    matches: dict[str, list[Match]] = {}
    for plan in subject.plans:
        for source in plan.sources:
            known = matches.setdefault(source.name, [])
            known += [match for match in subject.matches(plan, source) if match not in known]
    return matches


def _unsearched_sources(subject: Subject, plan: Plan, matches: Mapping[str, list[Match]]) -> list[str]:
    """Returns a note on each source that has columns with the key's names, and is not searched by them."""
    names = ", ".join(f"`{name}`" for name in subject.key)
    return [
        f"Source {source.name} was not searched by {names}, which there is another's key."
        for source in plan.sources
        if subject.is_named_in(plan, source) and subject.key not in matches[source.name]
    ]


def _catch_up_with_origin(stream: Stream | None, source: Source) -> list[str]:
    """Gets the events that are on their way from Kafka into the log, and returns what stays at the source's origin."""
    origin = source.origin
    if origin.is_external:
        remedy = "delete them there, then run `featurectl materialize`"
        return [f"Its rows in your table {origin.address}, and their features: {remedy}."]
    if origin.is_synced:
        remedy = "delete them there, then run `featurectl sync` and erase again. One that changes there comes back"
        return [f"Its rows in the {origin.noun} {origin.address}, which {source.name} is read from: {remedy}."]
    if origin.is_streamed and stream:
        catchup.flush(stream, source)
        return _remains_in_kafka(stream, source)
    if origin.is_streamed:
        return [f"Its messages in topic {origin.address}, and in featurectl's for that source."]
    return []


def _erase_online(
    project: Project, corrections: Mapping[str, list[Correction]], announce: Callable[[str], None], result: Erased
) -> None:
    """Corrects the rows of these sources' views and scrubs the stores, and adds to `result` what came of it."""
    applied = project.applied()
    try:
        for name, its_corrections in corrections.items():
            if applied.plan.views_fed_by(name):
                reports = materialize.correct(project, name, its_corrections, announce)
                result.rebuilt += [report.view for report in reports if report.rebuilt]
        result.remains += _scrub_stores(project, applied)
    except FeaturectlError as error:
        message = f"the events have left the log, but not the online rows: {error.message}"
        raise type(error)(message, f"{error.hint}, then erase again") from None


def _scrub_stores(project: Project, applied: Applied) -> list[str]:
    """Drops the old generations, has each store wipe what it has deleted, and returns what they say may remain."""
    workspace = project.workspace
    garbage.sweep(project)
    project.generations(applied.namespace).clear_feeds(applied.plan.views)  # They list the keys of changed rows.
    notes = [store.scrub() for store in project.stores.values()]
    if workspace.settings.online_url != workspace.own_settings.online_url:
        # `up` has put this store aside, and `down` fills it again.
        with closing(open_store(workspace.own_settings, workspace.root)) as own_store:
            Generations(own_store, applied.namespace).collect([])
            notes.append(own_store.scrub())
    return [note for note in notes if note]


def _remains_in_kafka(stream: Stream, source: Source) -> list[str]:
    names = stream.names.of_source(source)
    topic = source.origin.address
    remains = [
        f"Its messages in Kafka topic {name}, {_how_long(stream.kafka.config(name))}."
        for name in (topic, names.rejects)
    ]
    remains.append(
        f"Its messages in {names.log} and {names.pushes}, until they are trimmed and Kafka drops their segments."
    )
    if not catchup.for_gate(stream, source):
        remains.append(f"Any of its messages that the gate has not read from {topic} yet. Erase again once it has.")
    return remains


def _how_long(config: Mapping[str, str]) -> str:
    """Says when a topic with this configuration drops a message, or how to make it."""
    retention = int(config["retention.ms"])
    if "delete" not in config["cleanup.policy"]:
        return (
            "with no end: a compacted topic ignores its retention. Send a tombstone for each Kafka key that they have, "
            "and set `max.compaction.lag.ms`; or set `cleanup.policy=compact,delete` and a `retention.ms`"
        )
    if retention < 0:
        return "with no end: the topic has no time limit. Set its `retention.ms`, or use `kafka-delete-records.sh`"
    # Kafka drops only whole segments, each when its newest message is that old.
    segment = _duration(int(config["segment.ms"]))
    return f"until the topic's retention passes ({_duration(retention)}), and up to {segment} more (its `segment.ms`)"


def _duration(milliseconds: int) -> str:
    return times.format_duration(max(1, milliseconds // 1_000) * times.SECOND)
