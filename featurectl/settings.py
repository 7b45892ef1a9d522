"""A project's settings: `featurectl.toml`, overridden by FEATURECTL_* environment variables."""

import tomllib
from pathlib import Path

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from featurectl.errors import InputError, suggest

FILE_NAME = "featurectl.toml"
STATE_FOLDER = ".featurectl"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FEATURECTL_", env_ignore_empty=True, extra="forbid", frozen=True)

    project: str = Field("featurectl", pattern=r"^[A-Za-z][A-Za-z0-9_]{0,99}$")
    registry_url: str = Field(f"sqlite:///{STATE_FOLDER}/registry.db", repr=False)
    catalog_url: str = Field(f"sqlite:///{STATE_FOLDER}/catalog.db", repr=False)
    online_url: str = Field(f"sqlite:///{STATE_FOLDER}/online.db", repr=False)
    warehouse: str = f"{STATE_FOLDER}/warehouse"
    allow_eviction: bool = False
    memory: ByteSize = Field(ByteSize(4_000_000_000), ge=500_000_000)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(root: Path) -> Settings:
    path = root / FILE_NAME
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: {error}", 'write each setting as `name = "value"`, and save as UTF-8') from None
    for name in written.keys() - Settings.model_fields.keys():
        raise InputError(f"{path}: unknown setting `{name}`", suggest(name, Settings.model_fields, "settings"))
    try:
        return Settings(**written)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise InputError(
            f"the setting `{name}` is not valid: {problem['msg']}",
            f"correct it in {FILE_NAME} or in FEATURECTL_{name.upper()}",
        ) from None


def sqlite_path(url: str, root: Path) -> Path | None:
    """The file that a `sqlite:///` URL names, with relative paths counted from the project folder."""
    return root / url.removeprefix("sqlite:///") if url.startswith("sqlite:///") else None
