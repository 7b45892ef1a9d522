"""The HTTP routes: ours, Feast's, health and metrics.

Bodies are read and written here, not by FastAPI: so the key and the size are checked first, and no model is built
for any value.
"""

import asyncio
import json
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import metadata
from typing import Any, TypeVar

import pyarrow as pa
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from featurectl.errors import FeaturectlError, InputError, TooLargeError
from featurectl.online.answer import Answer
from featurectl.serving import access, feast_protocol, metrics, protocol
from featurectl.serving import http_models as models
from featurectl.serving.desk import Call, Desk, secret_of

_Body = TypeVar("_Body", bound=BaseModel)
_Route = TypeVar("_Route", bound=Callable[..., Any])
_NUMBERS = (pa.int64(), pa.float64())
_FAILURES: dict[int | str, dict[str, Any]] = {code: {"model": models.Problem} for _, code in protocol.CODES.values()}
_KEYED: dict[str, Any] = {"security": [{"key": []}, {}]}


def http_app(desk: Desk) -> FastAPI:
    app = FastAPI(title="featurectl", version=metadata.version("featurectl"), redoc_url=None)
    app.add_exception_handler(FeaturectlError, _problem)
    app.add_exception_handler(HTTPException, _no_route)

    def post(path: str, body: type[BaseModel], reply: type[BaseModel] | None, tag: str) -> Callable[[_Route], _Route]:
        described = {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}
        extra = {"requestBody": described, **_KEYED}
        return app.post(path, response_model=reply, responses=_FAILURES, openapi_extra=extra, tags=[tag])

    @post("/v1/services/{service}/features", models.LookupRequest, models.LookupResponse, "featurectl")
    async def get_online_features(service: str, request: Request) -> Response:
        """One row of features for each row of the request."""
        with _call(desk, "http.lookup", request) as call:
            access.require_read(call.key, service)
            body = await _body(desk, request, models.LookupRequest)
            return await desk.lookup(call, service, body.request, body.at, lambda answer: _reply(answer, body))

    @post("/v1/sources/{source}/events", models.PushRequest, models.PushResponse, "featurectl")
    async def push(source: str, request: Request) -> Response:
        """Appends events, all or none. On return they are durable."""
        with _call(desk, "http.push", request) as call:
            access.require_push(call.key, source)
            result = await desk.push(call, source, (await _body(desk, request, models.PushRequest)).events)
            return _json({"events": result.events, "duplicates": result.duplicates, "warnings": result.warnings})

    @app.get("/v1/services", responses=_FAILURES, openapi_extra=_KEYED, tags=["featurectl"])
    async def services(request: Request) -> dict[str, models.ServiceSchema]:
        """The services that the key may read."""
        with _call(desk, "http.services", request) as call:
            access.require_read(call.key, None)
            plan = (await asyncio.to_thread(desk.project.applied)).plan
            return {
                service.name: models.ServiceSchema(
                    keys={column.name: str(column.type) for column in service.keys},
                    inputs={column.name: str(column.type) for column in service.inputs},
                    outputs={output.name: str(output.expr.type) for output in service.outputs},
                )
                for service in plan.services
                if access.may_read(call.key, service.name)
            }

    @post("/get-online-features", models.FeastLookupRequest, None, "Feast")
    async def feast_get_online_features(request: Request) -> Response:
        with _call(desk, "http.feast_lookup", request) as call:
            access.require_read(call.key, None)
            body = await _body(desk, request, models.FeastLookupRequest)
            given = body.request_context | body.entities
            chosen = feast_protocol.selection(body.feature_service, body.features or (), given)

            def reply(answer: Answer) -> Response:
                return _json(feast_protocol.as_json(feast_protocol.results(answer, given, body.full_feature_names)))

            return await desk.lookup(call, chosen, given, None, reply)

    @post("/push", models.FeastPushRequest, None, "Feast")
    async def feast_push(request: Request) -> Response:
        with _call(desk, "http.feast_push", request) as call:
            access.require_push(call.key, None)
            body = await _body(desk, request, models.FeastPushRequest)
            await desk.push(call, body.push_source_name, _columns(body.df))
            return Response()

    @app.get("/health", tags=["operations"])
    async def health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/ready", responses={503: {"model": models.Problem}}, tags=["operations"])
    async def ready() -> dict[str, str]:
        """The kernels are warm, and the online store answers and has the plan's rows."""
        await asyncio.to_thread(desk.check_ready)
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response, responses=_FAILURES, openapi_extra=_KEYED, tags=["operations"])
    async def prometheus(request: Request) -> Response:
        """Summed over all workers, for Prometheus."""
        with _call(desk, "http.metrics", request) as call:
            access.require_read(call.key, None)
            return Response(await asyncio.to_thread(metrics.report), media_type=CONTENT_TYPE_LATEST)

    app.openapi()["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return app


def _call(desk: Desk, route: str, request: Request) -> AbstractContextManager[Call]:
    headers = request.headers
    try:
        seconds = float(headers["x-timeout-ms"]) / 1_000 if "x-timeout-ms" in headers else None
    except ValueError:
        seconds = math.nan
    if seconds is not None and not seconds > 0:
        raise InputError("the header `X-Timeout-Ms` is not a positive number", "give milliseconds, such as 50")
    return desk.call(route, secret_of(headers.get("authorization"), headers.get("x-api-key")), seconds)


async def _body(desk: Desk, request: Request, model: type[_Body]) -> _Body:
    most, data = desk.settings.max_request_bytes, bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > most:
                message = f"the body is over {int(most):,} bytes, the setting `max_request_bytes`"
                raise TooLargeError(message, "send it in parts")
        return model.model_validate_json(data)
    except ClientDisconnect:
        raise InputError("the body was cut off", "send it again") from None
    except ValidationError as error:
        problem = error.errors()[0]
        place = f"`{problem['loc'][0]}`" if problem["loc"] else "the body"
        raise InputError(f"{place:.200}: {problem['msg']}", "/docs describes each route's body") from None


def _columns(frame: Mapping[str, list[Any] | dict[str, Any]]) -> dict[str, list[Any]]:
    """pandas' `to_dict` gives each column as a dict from the index."""
    index = dict.fromkeys(label for column in frame.values() if isinstance(column, dict) for label in column)
    if len(index) > max(map(len, frame.values()), default=0):
        raise InputError("the columns of `df` have different indexes", "give each column as a list")
    return {name: list(map(c.get, index)) if isinstance(c, dict) else c for name, c in frame.items()}


def _reply(answer: Answer, body: models.LookupRequest) -> Response:
    reply: dict[str, Any] = {"plan_version": answer.plan_version, "features": _lists(answer.features())}
    if body.details:
        codes = zip(answer.schema.names, answer.statuses(), strict=True)
        reply["statuses"] = {name: list(map(protocol.STATUSES.__getitem__, some.tolist())) for name, some in codes}
        reply["freshness"] = _lists(answer.freshness())
    return _json(reply)


def _lists(arrays: Mapping[str, pa.Array]) -> dict[str, list[Any]]:
    # NumPy makes Python numbers several times as fast as Arrow does.
    return {
        name: column.to_numpy().tolist() if column.type in _NUMBERS and not column.null_count else column.to_pylist()
        for name, column in arrays.items()
    }


def _json(reply: object) -> Response:
    return Response(to_json(reply), media_type="application/json")


async def _problem(_: Request, error: Any) -> Response:
    code, status = protocol.codes_of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    body = json.dumps({"code": code, "detail": error.message[:2_000], "hint": error.hint[:2_000]})
    return Response(body, status, headers, "application/json")


async def _no_route(_: Request, error: Any) -> Response:
    body = json.dumps({"code": "UNIMPLEMENTED", "detail": error.detail, "hint": "/docs lists the routes"})
    return Response(body, error.status_code, error.headers, "application/json")
