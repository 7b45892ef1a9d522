"""Says where a source's events come from.

`ORIGIN_KINDS` has one entry for each word that can follow `from` in a source. Other code asks an origin how it behaves,
and never which kind it is.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class OriginKind:
    """How the origins of one kind are written, and how they behave."""

    noun: str
    """What its address names, in messages."""
    address_pattern: str
    address_hint: str
    """What to tell a user whose address does not match the pattern."""
    is_streamed: bool = False
    """Whether its events arrive on a Kafka topic, which the gate follows whenever the project has a Kafka."""
    is_external: bool = False
    """Whether its events stay in a table of the user's. They are read in place, so there is no log to write to."""
    is_synced: bool = False
    """Whether `sync` reads what is new in it, and appends that to the log."""
    needs_key: bool = False
    """Whether it tells of updates and deletes, which mean nothing without a `@key`."""
    connection: str = ""
    """The entry of the setting `connections` that has its server's address, unless the source says `via` another."""


_TOPIC = r"[A-Za-z0-9._-]{1,249}"
_TOPIC_HINT = "a topic is up to 249 letters, digits, dots, dashes and underscores"
_TEXT = r"\s*[^\0\s][^\0]*"
# An address is stored in the plan and shown, so it may not be a URL that could have a password or a token in it.
_NO_URL = r"(?![\w+]+://)"
_PATH = r"(?![\w+]+://([^/:]*:[^/]*@|[^?]*\?[^=]*=))" + _TEXT
_URL_HINT = "The address of the database goes in the setting `connections`"
_PATH_HINT = "write a path, or a URL such as s3://BUCKET/FOLDER with no password or token in it"

ORIGIN_KINDS = {
    "kafka": OriginKind("topic", _TOPIC, _TOPIC_HINT, is_streamed=True),
    "debezium": OriginKind("topic", _TOPIC, _TOPIC_HINT, is_streamed=True, needs_key=True),
    "iceberg": OriginKind("table", r"[^.]+(\.[^.]+)+", 'write "NAMESPACE.TABLE"', is_external=True),
    "postgres": OriginKind(
        "table",
        _NO_URL + r"[^.\0]+\.[^\0]+",
        f'write "SCHEMA.TABLE". {_URL_HINT}',
        is_synced=True,
        needs_key=True,
        connection="postgres",
    ),
    "sql": OriginKind(
        "query",
        _NO_URL + _TEXT,
        f'write "TABLE" or "SELECT ...". {_URL_HINT}',
        is_synced=True,
        connection="sql",
    ),
    "delta": OriginKind("table", _PATH, _PATH_HINT, is_synced=True),
    "files": OriginKind("path", _PATH, _PATH_HINT, is_synced=True),
}


@dataclass(frozen=True)
class Origin:
    """The `from KIND "ADDRESS" [via NAME]` of a source. `OriginKind` says what its properties mean."""

    kind: str
    address: str
    via: str = ""

    @property
    def is_streamed(self) -> bool:
        return self != DIRECT and ORIGIN_KINDS[self.kind].is_streamed

    @property
    def is_external(self) -> bool:
        return self != DIRECT and ORIGIN_KINDS[self.kind].is_external

    @property
    def is_synced(self) -> bool:
        return self != DIRECT and ORIGIN_KINDS[self.kind].is_synced

    @property
    def connection(self) -> str:
        return self.via or ORIGIN_KINDS[self.kind].connection

    @property
    def noun(self) -> str:
        return ORIGIN_KINDS[self.kind].noun


DIRECT = Origin("", "")
"""The origin of a source with no `from`, whose events come only by `ingest` and `push`."""
