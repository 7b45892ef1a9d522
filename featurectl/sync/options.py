"""The setting `sync_options`, which has a table for each source whose origin needs to be told something."""

from collections.abc import Collection

from featurectl.compiler.plan import Plan, Source
from featurectl.compiler.times import parse_duration
from featurectl.platform.errors import InputError, shown, suggest
from featurectl.platform.settings import Settings

_BUCKET_PREFIX = "s3."


def misnamed_options(settings: Settings, plan: Plan, source: str) -> list[str]:
    """Returns a warning of each table that names no source, if this source has none and so may have been meant."""
    tables = {name.partition(".")[0] for name in settings.sync_options}
    if source in tables:
        return []
    strays = sorted(tables - {one.name for one in plan.sources})
    return [f"[sync_options.{name}] names no applied source, so `{source}` is read without it" for name in strays]


class SourceOptions:
    """One source's options. Each method refuses a value of the wrong kind."""

    def __init__(self, settings: Settings, source: Source) -> None:
        self._settings = settings
        self.table = f"[sync_options.{source.name}]"
        prefix = f"{source.name}."
        given = settings.sync_options.items()
        self._values = {name.removeprefix(prefix): value for name, value in given if name.startswith(prefix)}

    def refuse_all_but(self, known: Collection[str]) -> None:
        """Raises an InputError for an option that is neither known nor a bucket's."""
        for name in self._values:
            if name not in known and not name.startswith(_BUCKET_PREFIX):
                raise InputError(f"{self.table} has the unknown option `{name}`", suggest(name, known, "options"))

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if isinstance(value, list):
            raise self._refusal(name, "give one value")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        value = self._values.get(name, [])
        return (value,) if isinstance(value, str) else tuple(value)

    def is_on(self, name: str) -> bool:
        value = self.text(name)
        if value not in (None, "true", "false"):
            raise self._refusal(name, "give true or false")
        return value == "true"

    def duration(self, name: str, default: int) -> int:
        """Returns a duration in microseconds."""
        value = self.text(name)
        parsed = default if value is None else parse_duration(value)
        if parsed is None:
            raise self._refusal(name, "give a duration such as 30s, 12h or 1d")
        return parsed

    def bucket(self) -> dict[str, str]:
        """Returns the options of a bucket: those of the warehouse, unless the source has its own."""
        own = {name: self.text(name) or "" for name in self._values if name.startswith(_BUCKET_PREFIX)}
        return own or self._settings.warehouse_options

    def _refusal(self, name: str, hint: str) -> InputError:
        return InputError(f"`{name}` in {self.table} cannot be {shown(self._values[name])}", hint)
