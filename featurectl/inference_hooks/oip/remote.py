"""A worker that is another server's model."""

import http.client
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict

from featurectl.errors import InputError, NotFoundError, StoreError
from featurectl.inference_hooks.batch import Batch, Scores
from featurectl.inference_hooks.oip import tensors
from featurectl.inference_hooks.oip.tensors import MESSAGES, Tensors

SCHEMES = ("http://", "https://", "grpc://", "grpcs://")
_SECONDS, _CONNECTIONS = 20, 4
_FORMS = "write http://HOST:PORT/v2/models/NAME or grpc://HOST:PORT/NAME, then /versions/V if it matters"


@dataclass(frozen=True)
class Address:
    scheme: str
    server: str
    prefix: str
    name: str
    version: str
    inputs: Sequence[str]
    output: str


def parse_address(text: str) -> Address:
    if "@" in text:
        raise InputError(
            "a remote model's address must not hold a password", "put its key in the setting `remote_keys`"
        )
    try:
        parts = urlsplit(text)
        options, _ = dict(parse_qsl(parts.query)), parts.port
    except ValueError:
        raise InputError(f"{text} is not the address of a model", _FORMS) from None
    path = re.fullmatch(r"(?:(.*)/v2/models)?/([^/]+)(?:/versions/([^/]+))?/?", parts.path)
    if not path or not parts.hostname or options.keys() - {"inputs", "output"}:
        raise InputError(f"{text} is not the address of a model", _FORMS)
    prefix, name, version = (part or "" for part in path.groups())
    inputs = options["inputs"].split(",") if "inputs" in options else ()
    return Address(
        parts.scheme, parts.netloc, prefix, unquote(name), unquote(version), inputs, options.get("output", "")
    )


class RemoteWorker:
    """The encoded matrices go to the model's inputs in order, and its first output is the score."""

    def __init__(self, address: str, key: str | None, workers: int, width: int | None) -> None:
        self._text, self._address, self._workers, self._width = address, parse_address(address), workers, width
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._link = (_Grpc if self._address.scheme.startswith("grpc") else _Http)(self._address, headers)
        self._inputs: dict[str, str] | None = None

    def start(self) -> int:
        """It asks nothing yet, so that a remote model that is down does not keep the server from being ready."""
        return self._workers or _CONNECTIONS

    def begin(self, batch: Batch) -> None:
        self._batch = batch

    def finish(self) -> Scores:
        return self.run(self._batch)

    def run(self, batch: Batch) -> Scores:
        try:
            found = self._link.infer(self._named(batch))
        except InputError as error:
            raise InputError(f"{self._text} refuses this request: {error.message:.500}", "see its own log") from None
        except (OSError, http.client.HTTPException, NotFoundError, StoreError, ValueError) as error:
            self._inputs = None
            message = f"the remote model {self._text} failed: {getattr(error, 'message', error)!s:.500}"
            raise StoreError(message, "check that it is running, its name, and the setting `remote_keys`") from None
        try:
            output = found[self._address.output or next(iter(found), "")]
            if output.shape[:1] != (batch.rows,):
                raise ValueError
            scores: Scores = np.where(output == None, math.nan, output).astype(np.float64)  # noqa: E711
            return scores.reshape(batch.rows, self._width or -1)
        except (KeyError, ValueError, TypeError):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in found.items()) or "nothing"
            hint = "it must give numbers for each row. Choose among its outputs with `?output=NAME`"
            raise StoreError(f"for {batch.rows} rows, {self._text} gives {shapes:.500}", hint) from None

    def check(self) -> None:
        """A connection that has dropped is made again by the next batch."""

    def close(self) -> None:
        self._link.close()

    def _named(self, batch: Batch) -> Tensors:
        if self._inputs is None:
            self._inputs = {tensor["name"]: tensor.get("datatype", "") for tensor in self._link.describe()}
        names = self._address.inputs or list(self._inputs) or ("features", "categories")[: len(batch.arrays)]
        if len(names) != len(batch.arrays):
            raise StoreError(f"it takes {len(names)} inputs, but the encoding makes {len(batch.arrays)}")
        return {
            name: array.astype(tensors.DTYPES.get(self._inputs.get(name, "").replace("BYTES", ""), array.dtype))
            for name, array in zip(names, batch.arrays, strict=True)
        }


class _Http:
    def __init__(self, address: Address, headers: dict[str, str]) -> None:
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        self._connection, self._headers = kind(address.server, timeout=_SECONDS), headers
        self._root = f"{address.prefix}/v2"
        self._model = f"{self._root}/models/{quote(address.name, safe='')}"
        self._model += f"/versions/{quote(address.version, safe='')}" if address.version else ""
        self._is_binary = False

    def describe(self) -> list[dict[str, Any]]:
        self._is_binary = tensors.BINARY in (self._metadata(self._root).get("extensions") or ())
        return list(self._metadata(self._model).get("inputs") or ())

    def infer(self, arrays: Tensors) -> Tensors:
        header = {"parameters": {"binary_data_output": True}} if self._is_binary else {}
        body, headers = tensors.write_body(header, "inputs", arrays, self._is_binary, math.nan)
        response, reply = self._exchange(f"{self._model}/infer", body, headers)
        if response.status != 200:
            kind = InputError if response.status in (400, 422, 500) else StoreError
            raise kind(f"{response.status} {reply[:500].decode(errors='replace')}")
        try:
            return tensors.read_body(reply, response.getheader(tensors.HEADER_LENGTH), "outputs")[1]
        except InputError as error:
            raise StoreError(f"in its reply, {error.message}") from None

    def close(self) -> None:
        self._connection.close()

    def _metadata(self, path: str) -> dict[str, Any]:
        response, reply = self._exchange(path, None, {})
        found = json.loads(reply) if response.status == 200 else {}
        return found if isinstance(found, dict) else {}

    def _exchange(self, path: str, body: bytes | None, headers: dict[str, str]) -> tuple[Any, bytes]:
        was_open = self._connection.sock is not None
        try:
            self._connection.request("POST" if body else "GET", path, body, self._headers | headers)
            response = self._connection.getresponse()
            return response, response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if was_open and isinstance(error, ConnectionError):  # The server had closed it while it was idle.
                return self._exchange(path, body, headers)
            raise


class _Grpc:
    def __init__(self, address: Address, headers: dict[str, str]) -> None:
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1_000)]
        self._address, self._headers = address, list(headers.items())
        self._channel = (
            grpc.secure_channel(address.server, grpc.ssl_channel_credentials(), options)
            if address.scheme == "grpcs"
            else grpc.insecure_channel(address.server, options)
        )

    def describe(self) -> list[dict[str, Any]]:
        named = MESSAGES["Named"](name=self._address.name, version=self._address.version)
        try:
            return list(map(MessageToDict, self._call("ModelMetadata", named, "ModelDescription").inputs))
        except NotFoundError:
            return []

    def infer(self, arrays: Tensors) -> Tensors:
        request = MESSAGES["InferRequest"](model_name=self._address.name, model_version=self._address.version)
        tensors.write_messages(request.inputs, request.raw_input_contents, arrays)
        reply = self._call("ModelInfer", request, "InferResponse")
        return tensors.read_messages(reply.outputs, reply.raw_output_contents)

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: str, message: Any, reply: str) -> Any:
        call = self._channel.unary_unary(f"/{tensors.SERVICE}/{method}", None, MESSAGES[reply].FromString)
        try:
            return call(message.SerializeToString(), timeout=_SECONDS, metadata=self._headers)
        except grpc.RpcError as error:
            code = error.code().name
            blames_input = code in ("INVALID_ARGUMENT", "INTERNAL", "UNKNOWN")
            kind = InputError if blames_input else NotFoundError if code == "UNIMPLEMENTED" else StoreError
            raise kind(f"{code} {error.details()}") from None
