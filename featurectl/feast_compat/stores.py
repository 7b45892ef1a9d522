"""Feast's online and offline store plugins. Both only read: featurectl makes the features."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa
from feast.feature_service import FeatureService
from feast.infra.offline_stores.offline_store import OfflineStore, RetrievalJob, RetrievalMetadata
from feast.infra.offline_stores.offline_utils import infer_event_timestamp_from_entity_df
from feast.infra.online_stores.online_store import OnlineStore
from feast.online_response import OnlineResponse
from feast.protos.feast.serving.ServingService_pb2 import GetOnlineFeaturesResponse
from feast.protos.feast.types.Value_pb2 import RepeatedValue, Value
from feast.repo_config import FeastConfigBaseModel

from featurectl.errors import InputError
from featurectl.lifecycle.lookups import Lookups
from featurectl.lifecycle.project import Project
from featurectl.serving import feast_protocol
from featurectl.serving.feast_protocol import Projection


class FeaturectlOnlineStoreConfig(FeastConfigBaseModel):
    type: str = f"{__name__}.FeaturectlOnlineStore"
    path: str = "."
    """The featurectl project's folder, from that of `feature_store.yaml`."""


class FeaturectlOfflineStoreConfig(FeaturectlOnlineStoreConfig):
    type: str = f"{__name__}.FeaturectlOfflineStore"


@cache
def _open(root: Path) -> tuple[Project, Lookups]:
    project = Project(root)
    return project, Lookups(project)


def _root(config: Any, store: Any) -> Path:
    return Path(config.repo_path or ".").absolute() / str(store.path)


def _read_only(*_: Any, **__: Any) -> NoReturn:
    hint = "send events with `featurectl ingest`, `FeatureStore.push` or the server's `/push`"
    raise InputError("featurectl makes these features from events, so Feast cannot write or copy them", hint)


class FeaturectlOnlineStore(OnlineStore):
    def get_online_features(
        self, config: Any, features: Any, entity_rows: Any, registry: Any, project: str,
        full_feature_names: bool = False, include_feature_view_version_metadata: bool = False,
    ) -> OnlineResponse:  # fmt: skip
        if not isinstance(entity_rows, Mapping):
            names = dict.fromkeys(name for row in entity_rows for name in row)
            entity_rows = {name: [row.get(name) for row in entity_rows] for name in names}
        request = {
            name: [feast_protocol.python_value(v) if isinstance(v, Value) else v for v in _items(values)]
            for name, values in entity_rows.items()
        }
        service, references = (features.name, ()) if isinstance(features, FeatureService) else (None, features)
        return OnlineResponse(_look_up(config, service, references, request, full_feature_names))

    async def get_online_features_async(self, *args: Any, **kwargs: Any) -> OnlineResponse:
        return await asyncio.to_thread(self.get_online_features, *args, **kwargs)

    def online_read(
        self, config: Any, table: Any, entity_keys: list[Any], requested_features: list[str] | None = None
    ) -> list[tuple[Any, dict[str, Any] | None]]:
        names = requested_features or [feature.name for feature in table.features]
        rows = [dict(zip(key.join_keys, key.entity_values, strict=True)) for key in entity_keys]
        request = {name: [feast_protocol.python_value(row[name]) for row in rows] for name in table.join_keys}
        vectors = _look_up(config, None, [f"{table.name}:{name}" for name in names], request, True).results[
            -len(names) :
        ]
        return [
            (
                vectors[0].event_timestamps[row].ToDatetime(),
                {n: v.values[row] for n, v in zip(names, vectors, strict=True)},
            )
            for row in range(len(rows))
        ]

    online_write_batch = _read_only

    def update(self, *_: Any, **__: Any) -> None:
        """There is nothing to set up: `featurectl apply` has."""

    def teardown(self, *_: Any, **__: Any) -> None:
        """The rows are featurectl's, and stay."""


def _items(values: Any) -> Any:
    if isinstance(values, str | bytes):
        raise InputError(f"`entity_rows` has {values!r} where a list belongs", "give a list for each key")
    return values.val if isinstance(values, RepeatedValue) else values


def _look_up(config: Any, service: str | None, references: Sequence[str], request: dict[str, Any], full: bool) -> Any:
    lookups = _open(_root(config, config.online_store))[1]
    answer = lookups.answer(feast_protocol.selection(service, references, request), request, None)
    return feast_protocol.as_message(feast_protocol.results(answer, request, full), GetOnlineFeaturesResponse)


class FeaturectlOfflineStore(OfflineStore):
    @staticmethod
    def get_historical_features(
        config: Any, feature_views: list[Any], feature_refs: list[str], entity_df: Any, registry: Any, project: str,
        full_feature_names: bool = False, **_: Any,
    ) -> RetrievalJob:  # fmt: skip
        if not isinstance(entity_df, pd.DataFrame):
            raise InputError("`entity_df` is not a pandas DataFrame", "give one, with the keys and `event_timestamp`")
        projections = {
            view.projection.name_to_use(): Projection(view.name, view.projection.join_key_map) for view in feature_views
        }
        return _Join(_root(config, config.offline_store), feature_refs, projections, entity_df, full_feature_names)

    pull_latest_from_table_or_query = staticmethod(_read_only)
    pull_all_from_table_or_query = staticmethod(_read_only)
    offline_write_batch = staticmethod(_read_only)


class _Join(RetrievalJob):
    def __init__(
        self, root: Path, references: list[str], projections: dict[str, Projection], spine: Any, full_names: bool
    ) -> None:
        self._project = _open(root)[0]
        self._plan = self._project.applied().plan
        self._service = feast_protocol.service_of(self._plan, references, projections)
        self._names = feast_protocol.output_names(self._service, full_names)
        for name in set(self._names).intersection(spine.columns):
            raise InputError(f"`entity_df` already has a column `{name}`", "drop it, or set `full_feature_names`")
        self._references, self._spine, self._full_names = references, spine, full_names
        self._time = infer_event_timestamp_from_entity_df(dict(spine.dtypes))

    @property
    def full_feature_names(self) -> bool:
        return self._full_names

    @property
    def on_demand_feature_views(self) -> list[Any]:
        return []

    @property
    def metadata(self) -> RetrievalMetadata:
        times, keys = self._spine[self._time], [key.name for key in self._service.keys]
        return RetrievalMetadata(self._references, keys, times.min(), times.max())

    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        from featurectl.offline.training import TrainingSets

        project, spine = self._project, pa.Table.from_pandas(self._spine, preserve_index=False)
        sets = TrainingSets(project.workspace, project.logs, self._plan, self._service, self._time, as_known=False)
        joined = sets.from_frame(spine)
        return joined.rename_columns([*spine.column_names, *self._names])

    def _to_df_internal(self, timeout: int | None = None) -> Any:
        return self._to_arrow_internal(timeout).to_pandas()

    persist = _read_only
