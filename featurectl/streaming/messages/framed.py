"""Avro and Protobuf messages, framed with the id of their schema in a schema registry."""

import io
from collections.abc import Callable
from datetime import UTC
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message_factory import GetMessageClass

from featurectl.errors import InputError, StoreError
from featurectl.kernels.convert import Problem
from featurectl.offline.readers.jsonl import parse_objects
from featurectl.settings import Settings

_HEADER = 5
_UNKNOWN_SCHEMA = 40403
_Read = Callable[[bytes], Any]


class FramedDecoder:
    """A message that cannot be read is a problem with that message. A registry that cannot be reached is an error."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        try:
            self._registry = SchemaRegistryClient(
                {"url": settings.schema_registry_url, "max.retries": 0, **settings.schema_registry_options}
            )
        except (ValueError, TypeError, OSError) as error:
            message = settings.redact(f"the setting `schema_registry_options` is not valid: {error}")
            raise InputError(message, "its names are those of confluent-kafka's SchemaRegistryClient") from None
        self._readers: dict[bytes, _Read] = {}

    def __call__(self, value: bytes) -> dict[str, Any] | Problem:
        if len(value) < _HEADER:
            return Problem("", None, "this is neither JSON nor a message with a schema's id")
        header = value[:_HEADER]
        schema_id = int.from_bytes(header)
        try:
            read = self._readers.get(header) or self._readers.setdefault(header, self._reader(schema_id))
        except Exception as error:
            if schema_id >= 2**31 or (isinstance(error, SchemaRegistryError) and error.error_code == _UNKNOWN_SCHEMA):
                return Problem("", None, f"the schema registry has no schema {schema_id}")
            message = self._settings.redact(f"the schema registry failed to give schema {schema_id}: {error}")
            raise StoreError(message, "check `schema_registry_url` and `schema_registry_options`") from None
        try:
            record = read(value)
        except Exception as error:  # Each decoder has its own many ways of refusing bytes.
            return Problem("", None, f"this does not match its schema, {schema_id}: {error!r:.200}")
        return record if isinstance(record, dict) else Problem("", None, "this is not a record")

    def _reader(self, schema_id: int) -> _Read:
        """Fetches all that the schema needs, so that reading a message never has to."""
        schema = self._registry.get_schema(schema_id)
        if schema.schema_type == "PROTOBUF":
            return self._protobuf(schema_id)
        if schema.schema_type == "JSON":
            return lambda value: next(iter(parse_objects([value[_HEADER:]])[0]), None)
        avro: Any = AvroDeserializer(self._registry)
        avro._get_parsed_schema(schema)
        return lambda value: avro(value)

    def _protobuf(self, schema_id: int) -> _Read:
        # The deserializer wants a message class, and the one place that has them is the registry. These two methods
        # of its own build them from there, imports included.
        resolver: Any = ProtobufDeserializer(Empty, None, self._registry)
        self._registry.clear_caches()  # It holds the schema as text.
        file, pool = resolver._get_parsed_schema(self._registry.get_schema(schema_id, fmt="serialized"))
        deserializers: dict[tuple[int, ...], Any] = {}

        def read(value: bytes) -> Any:
            frame: Any = SchemaId("PROTOBUF")
            frame.from_bytes(io.BytesIO(value))
            path = tuple(frame.message_indexes)
            if path not in deserializers:
                descriptor = resolver._get_message_desc(pool, pool.FindFileByName(file.name), list(path))
                deserializers[path] = ProtobufDeserializer(GetMessageClass(descriptor))
            return _fields(deserializers[path](value))

        return read


def _fields(message: Any) -> dict[str, Any]:
    """A field that can tell that it was never set is null. Any other has Protobuf's default."""
    return {
        field.name: _plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _plain(field: Any, value: Any) -> Any:
    if field.is_repeated:
        return list(value) or None
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    if field.message_type and field.message_type.full_name == "google.protobuf.Timestamp":
        return value.ToDatetime(UTC)
    return value.value if field.message_type and field.message_type.file.name.endswith("/wrappers.proto") else value
