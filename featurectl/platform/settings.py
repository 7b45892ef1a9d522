"""A project's settings: `featurectl.toml`, overridden by FEATURECTL_* environment variables."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import BeforeValidator, ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from featurectl.platform.errors import InputError, suggest
from featurectl.platform.text import decoded

FILE_NAME = "featurectl.toml"
STATE_FOLDER = ".featurectl"
_SECRET_OPTION = re.compile(r"password|secret|token|jaas|user\.info|key\.pem|keystore\.key|oauthbearer\.config")
_SECRET_TEXT = re.compile(r"(?s)password=.*?;|-----BEGIN.*?-----END")
_URL_PASSWORD = re.compile(r"(?s)://[^:/]*:(.*)@")
_NAMED_SECRET = re.compile(r"(?i)(?:password|passwd|pwd|secret|token|key)\w*\s*=\s*(?:'((?:\\.|[^'])*)'|([^&;\s]+))")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[^ ]")
_SYNTAX_HINT = 'write each setting as `name = "value"`, and a value with a backslash in single quotes'


def _flattened(options: Any) -> Any:
    """Returns a table of options with dotted names and with text for values, as Kafka and Flink want them.

    TOML reads `sasl.username = ...` as a table in a table. Whatever is not a table is returned as it is.
    """
    if not isinstance(options, dict):
        return options
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": text for inner, text in _flattened(value).items()}
        elif isinstance(value, bool | int | float):
            flat[name] = str(value).lower()
        else:
            flat[name] = value
    return flat


Options = Annotated[dict[str, str], BeforeValidator(_flattened)]
"""A setting that is a table of options for another program."""


class Settings(BaseSettings):
    """Every setting, with its default and its bounds. The manual's reference says what each means."""

    model_config = SettingsConfigDict(env_prefix="FEATURECTL_", env_ignore_empty=True, extra="forbid", frozen=True)

    project: str = Field("featurectl", pattern=r"^[A-Za-z][A-Za-z0-9_]{0,99}$")
    registry_url: str = Field(f"sqlite:///{STATE_FOLDER}/registry.db", repr=False)
    catalog_url: str = Field(f"sqlite:///{STATE_FOLDER}/catalog.db", repr=False)
    online_url: str = Field(f"sqlite:///{STATE_FOLDER}/online.db", repr=False)
    warehouse: str = f"{STATE_FOLDER}/warehouse"
    warehouse_options: Options = Field({}, repr=False)
    lake_catalog: str = "default"
    lake_options: Options = Field({}, repr=False)
    connections: Options = Field({}, repr=False)
    sync_options: Annotated[dict[str, str | list[str]], BeforeValidator(_flattened)] = Field({}, repr=False)
    online_stores: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,50}$")], str] = Field({}, repr=False)
    online_store: str = ""
    allow_eviction: bool = False
    collocate_memory: ByteSize = Field(ByteSize(2_000_000_000), ge=1)
    collocate_seconds: float = Field(1, ge=0.05, le=3_600)
    memory: ByteSize = Field(ByteSize(4_000_000_000), ge=500_000_000)
    kafka_servers: str = ""
    kafka_options: Options = Field({}, repr=False)
    kafka_replicas: int = Field(0, ge=0, le=100)
    kafka_min_replicas: int = Field(0, ge=0, le=100)
    keyed_sources: tuple[str, ...] = ()
    partitions: int = Field(4, ge=1, le=1_000)
    schema_registry_url: str = Field("", pattern=r"^(https?://.+)?$", repr=False)
    schema_registry_options: Options = Field({}, repr=False)
    flink_url: str = Field("", pattern=r"^(https?://[^/@]+/?)?$")
    flink_options: Options = Field({}, repr=False)
    archive_seconds: float = Field(3, gt=0, le=3_600)
    ray_address: str = ""
    max_rows: int = Field(100_000, ge=1)
    max_request_bytes: ByteSize = Field(ByteSize(16_000_000), ge=1_000, le=2_000_000_000)
    max_queue: int = Field(64, ge=1)
    model_device: Literal["auto", "cpu", "cuda"] = "auto"
    model_workers: int = Field(0, ge=0, le=256)
    model_threads: int = Field(0, ge=0, le=1_024)
    model_batch_rows: int = Field(1_024, ge=1, le=1_000_000)
    model_batch_tokens: int = Field(4_096, ge=1, le=1_000_000)
    model_queue: int = Field(64, ge=1)
    model_precision: Literal["auto", "full", "half"] = "auto"
    model_buckets: bool | None = None
    model_compile: bool | str = Field(False, union_mode="left_to_right")
    model_embeddings: Literal["auto", "host", "device"] = "auto"
    model_cache: str = f"{STATE_FOLDER}/model-cache"
    model_target_seconds: float = Field(0.05, gt=0, le=3_600)
    remote_keys: Options = Field({}, repr=False)
    log_sample_rate: float = Field(0, ge=0, le=1)
    log_buffer: ByteSize = Field(ByteSize(64_000_000), ge=1_000)
    log_seconds: float = Field(3, gt=0, le=3_600)
    log_days: float = Field(30, gt=0, le=36_500)
    drift_psi: float = Field(0.2, gt=0)
    drift_ks: float = Field(0.15, gt=0)
    drift_js: float = Field(0.15, gt=0)
    drift_rate: float = Field(0.1, gt=0)
    drift_min_rows: int = Field(100, ge=2)
    monitor_seconds: float = Field(300, gt=0, le=86_400)
    monitor_window: float = Field(3_600, gt=0, le=366 * 86_400)

    @field_validator("*")
    @classmethod
    def _has_no_nul(cls, value: Any) -> Any:
        texts = [*value, *value.values()] if isinstance(value, dict) else [value]
        if any(isinstance(text, str) and "\0" in text for text in texts):
            raise ValueError("it holds a NUL character")
        return value

    @field_validator("schema_registry_url", "flink_url")
    @classmethod
    def _is_url(cls, url: str) -> str:
        try:
            urlsplit(url)
        except ValueError:  # Its text may quote a password.
            raise ValueError("it is not a well-formed URL") from None
        return url

    def redact(self, text: str) -> str:
        """Returns text from another program, which may quote its configuration, with every secret hidden."""
        services = (self.kafka_options, self.schema_registry_options, self.flink_options)
        options = [
            option for table in (*services, self.warehouse_options, self.sync_options) for option in table.items()
        ]
        secrets = [str(value) for name, value in options if _SECRET_OPTION.search(name)]
        secrets += [secret for address in self.connections.values() for secret in _secrets_in(address)]
        secrets.append(urlsplit(self.schema_registry_url).password or "")
        # The longest go first, because one secret may be part of another.
        for secret in sorted(secrets, key=len, reverse=True):
            if secret:
                text = text.replace(secret, "[hidden]")
        return _SECRET_TEXT.sub("[hidden]", text)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Puts the environment before the file, whose settings are given to the constructor."""
        return env_settings, init_settings


def _secrets_in(address: str) -> list[str]:
    """Returns the passwords and tokens in a database's URL or connection string, both as written and decoded."""
    found = _URL_PASSWORD.findall(address)
    for spelling in (address, unquote(address)):
        found += [quoted or plain for quoted, plain in _NAMED_SECRET.findall(spelling)]
    return [*found, *map(unquote, found)]


def load_settings(root: Path) -> Settings:
    """Returns the settings of the project in this folder, or raises InputError naming the one that is wrong."""
    path = root / FILE_NAME
    written = _read_toml(path)
    _refuse_unknown_names(path, written)
    _refuse_control_characters(path, written)
    try:
        return Settings(**{name: _flattened(value) for name, value in written.items()})
    except SettingsError as error:
        raise InputError(str(error), 'give options in the environment as JSON: {"name": "value"}') from None
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise InputError(
            f"the setting `{name}` is not valid: {problem['msg'].removeprefix('Value error, ')}",
            f"correct it in {FILE_NAME} or in FEATURECTL_{name.upper()}",
        ) from None


def _read_toml(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return tomllib.loads(decoded(path.read_bytes(), str(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}", _SYNTAX_HINT) from None


def _refuse_unknown_names(path: Path, written: dict[str, Any]) -> None:
    for name in written:
        if name not in Settings.model_fields:
            raise InputError(f"{path}: unknown setting `{name}`", suggest(name, Settings.model_fields, "settings"))


def _refuse_control_characters(path: Path, written: dict[str, Any]) -> None:
    """Catches a Windows path in double quotes, where TOML reads a backslash and a letter as a control character."""
    for name, value in _flattened(written).items():
        if not isinstance(value, str):
            continue
        # An option may be a key of several lines, so of those only one that starts as a Windows path is checked.
        if "_options." in name and not _WINDOWS_PATH.match(value):
            continue
        control = _CONTROL_CHARACTER.search(value)
        if control:
            raise InputError(f"{path}: the setting `{name}` holds the control character {control[0]!r}", _SYNTAX_HINT)


def path_in(root: Path, written: str) -> Path:
    """Returns the path that a setting names. A relative one counts from the project's folder, `root`."""
    if written.startswith("~/"):  # No shell has read the settings, so nothing has expanded this yet.
        return Path.home() / written.removeprefix("~/")
    return root / written


def sqlite_path(url: str, root: Path) -> Path | None:
    """Returns the file that a `sqlite:///` URL names, or None for any other URL."""
    if not url.startswith("sqlite:///"):
        return None
    return path_in(root, url.removeprefix("sqlite:///"))


def check_url(url: str, at_signs: int) -> None:
    """Refuses a URL in which part of the password would be taken for a host or a path, and then be shown in messages.

    `at_signs` is how many unescaped `@` the password may have, which depends on the client that reads the URL.
    """
    if _is_well_formed(url, at_signs):
        return
    match = re.match(r"([\w+]*)://", url)
    scheme = match[1] if match else ""
    hint = "write SCHEME://USER:PASSWORD@HOST:PORT, and in a password write @ as %40, / as %2F, ? as %3F and # as %23"
    raise InputError(f"the {scheme}:// URL in the settings is not well formed", hint)


def _is_well_formed(url: str, at_signs: int) -> bool:
    try:
        parts = urlsplit(url)
        _, _, hosts = parts.netloc.rpartition("@")
        for host in hosts.split(","):
            _ = urlsplit(f"//{host}").port  # Reading a port that is not a number raises ValueError.
    except ValueError:
        return False
    if "@" in parts.path or "@" in parts.fragment:
        return False
    return (parts.password or "").count("@") <= at_signs
