"""The gRPC clients. They need only grpc, protobuf, NumPy and Arrow."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

import grpc
import pyarrow as pa

from featurectl.errors import FeaturectlError, InputError, OverloadError, TooLargeError
from featurectl.serving import arrays, columns, protocol

_ERRORS = {code: kind for kind, (code, _) in protocol.CODES.items()}
_ERRORS["CANCELLED"] = OverloadError  # gRPC itself drops a call so, when too many wait to be accepted.
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]
_HINTS = {
    "UNAVAILABLE": "check that `featurectl serve` is running there, and whether it expects TLS",
    "DEADLINE_EXCEEDED": "ask for fewer rows, or raise `timeout`",
}
Time = date | str | None


@dataclass(frozen=True)
class Lookup:
    features: pa.Table
    statuses: pa.Table
    """For each value: `present`, `null`, or `unseen` if the view has no row for the entity."""
    freshness: pa.Table
    """For each view or alias, the time of the newest event behind each row."""
    plan_version: int


@dataclass(frozen=True)
class Pushed:
    events: int
    duplicates: int
    warnings: list[str]


class _Base:
    _grpc: Any = grpc

    def __init__(
        self,
        address: str = "127.0.0.1:6566",
        *,
        key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        timeout: float | None = 10.0,
        connections: int = 1,
    ) -> None:
        """`tls` is True to trust the system's authorities, or a PEM file to trust. `timeout` is in seconds.

        A connection stays with one of the server's workers, so it takes several to use them all.
        """
        if key and not (key.isascii() and key.isprintable()):
            raise InputError("the API key has characters that no key has", "give it without its line break")
        self._address, self._timeout, self._connections = address, timeout, max(1, connections)
        self._metadata = (("authorization", f"Bearer {key}"),) if key else None
        if address.startswith(("http://", "https://")):
            raise InputError(f"{address} is a URL", "give the server's gRPC address, such as 127.0.0.1:6566")
        try:
            trusted = None if isinstance(tls, bool) else Path(tls).read_bytes()
        except OSError as error:
            raise InputError(f"`tls`: {tls}: {error.strerror}", "name a PEM file, or give True") from None
        self._credentials = grpc.ssl_channel_credentials(trusted) if tls else None
        self._channels: list[Any] = []
        self._methods: Iterator[dict[str, Any]] | None = None

    def _call(self, method: str, message: Any, timeout: float | None) -> Any:
        if self._methods is None:
            opened = [self._open() for _ in range(self._connections)]
            self._channels += opened
            names = ("GetOnlineFeatures", "Push", "Score")
            self._methods = itertools.cycle(
                [{name: channel.unary_unary(f"/{protocol.SERVICE}/{name}") for name in names} for channel in opened]
            )
        timeout = self._timeout if timeout is None else timeout
        return next(self._methods)[method](message.SerializeToString(), timeout=timeout, metadata=self._metadata)

    def _open(self) -> Any:
        if self._credentials:
            return self._grpc.secure_channel(self._address, self._credentials, _OPTIONS)
        return self._grpc.insecure_channel(self._address, _OPTIONS)

    def _taken(self) -> list[Any]:
        channels, self._channels, self._methods = self._channels, [], None
        return channels

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, (message, _, hint) = error.code().name, (error.details() or "").partition("\nhint: ")
            if code == "RESOURCE_EXHAUSTED" and "larger than max" in message:
                raise TooLargeError(f"the request is too large: {message}", "send it in parts") from None
            if not hint:  # It is gRPC's own.
                message, hint = f"the server at {self._address} did not answer: {message}", _HINTS.get(code, "")
            raise _ERRORS.get(code, FeaturectlError)(message, hint) from None


class Client(_Base):
    """Safe to share among threads. It connects on first use, and again whenever it has to."""

    def get_online_features(
        self, service: str, request: Any, at: Time = None, *, timeout: float | None = None
    ) -> pa.Table:
        """The table that `FeatureStore.get_online_features` gives."""
        with self._typed_errors():
            return _features(self._call("GetOnlineFeatures", _lookup_request(service, request, at, False), timeout))

    def lookup(self, service: str, request: Any, at: Time = None, *, timeout: float | None = None) -> Lookup:
        """The same, with each value's status and each row's freshness."""
        with self._typed_errors():
            return _lookup(self._call("GetOnlineFeatures", _lookup_request(service, request, at, True), timeout))

    def push(self, source: str, events: Any, *, timeout: float | None = None) -> Pushed:
        with self._typed_errors():
            return _pushed(self._call("Push", _push_request(source, events), timeout))

    def score(
        self,
        model: str,
        request: Any,
        at: Time = None,
        *,
        version: int | None = None,
        details: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The table that `FeatureStore.score` gives."""
        with self._typed_errors():
            return _scores(self._call("Score", _score_request(model, request, at, version, details), timeout))

    def close(self) -> None:
        for channel in self._taken():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio. It belongs to the event loop that first uses it."""

    _grpc = grpc.aio

    async def get_online_features(
        self, service: str, request: Any, at: Time = None, *, timeout: float | None = None
    ) -> pa.Table:
        message = _lookup_request(service, request, at, False)
        with self._typed_errors():
            return _features(await self._call("GetOnlineFeatures", message, timeout))

    async def lookup(self, service: str, request: Any, at: Time = None, *, timeout: float | None = None) -> Lookup:
        with self._typed_errors():
            return _lookup(await self._call("GetOnlineFeatures", _lookup_request(service, request, at, True), timeout))

    async def push(self, source: str, events: Any, *, timeout: float | None = None) -> Pushed:
        with self._typed_errors():
            return _pushed(await self._call("Push", _push_request(source, events), timeout))

    async def score(
        self,
        model: str,
        request: Any,
        at: Time = None,
        *,
        version: int | None = None,
        details: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        with self._typed_errors():
            return _scores(await self._call("Score", _score_request(model, request, at, version, details), timeout))

    async def close(self) -> None:
        for channel in self._taken():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _lookup_request(service: str, request: Any, at: Time, details: bool) -> Any:
    return _filled(protocol.LookupRequest(service=service, details=details), request, at)


def _score_request(model: str, request: Any, at: Time, version: int | None, details: bool) -> Any:
    if version is not None and not (isinstance(version, int) and 0 < version < 2**32):
        raise InputError(f"`version` is {version!r}", "a version is a number, from 1")
    return _filled(protocol.ScoreRequest(model=model, version=version, details=details), request, at)


def _filled(message: Any, request: Any, at: Time) -> Any:
    if at == "":
        raise InputError("`at` is empty", "give a time such as 2024-01-31T12:00:00Z, or None for now")
    message.at = "" if at is None else str(at)
    columns.write_request(message.columns, request)
    return message


def _push_request(source: str, events: Any) -> Any:
    message = protocol.PushRequest(source=source)
    columns.write_request(message.columns, events)
    return message


def _features(reply: bytes) -> pa.Table:
    message = protocol.LookupResponse.FromString(reply)
    return arrays.read_table(message.features, message.rows)


def _lookup(reply: bytes) -> Lookup:
    message = protocol.LookupResponse.FromString(reply)
    features, freshness = (arrays.read_table(part, message.rows) for part in (message.features, message.freshness))
    statuses = [arrays.strings(protocol.STATUSES[code] for code in column.statuses) for column in message.features]
    return Lookup(features, pa.Table.from_arrays(statuses, features.column_names), freshness, message.plan_version)


def _scores(reply: bytes) -> pa.Table:
    message = protocol.ScoreResponse.FromString(reply)
    return arrays.read_table(message.columns, message.rows)


def _pushed(reply: bytes) -> Pushed:
    message = protocol.PushResponse.FromString(reply)
    return Pushed(message.events, message.duplicates, list(message.warnings))
