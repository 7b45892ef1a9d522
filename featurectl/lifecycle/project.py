"""One project's registry, logs and online store, each opened when it is first needed."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from featurectl.compiler.plan import Plan
from featurectl.errors import NotFoundError
from featurectl.online.generations import Generations
from featurectl.online.store import OnlineStore, open_store
from featurectl.registry.versions import Applied, Registry
from featurectl.workspace import Workspace

if TYPE_CHECKING:
    from featurectl.offline.catalog import Logs


class Project:
    def __init__(self, root: Path) -> None:
        self.workspace = Workspace(root)
        self.registry = Registry(self.workspace)

    @cached_property
    def logs(self) -> "Logs":
        from featurectl.offline.catalog import Logs

        return Logs(self.workspace)

    @cached_property
    def online(self) -> OnlineStore:
        return open_store(self.workspace.settings, self.workspace.root)

    def generations(self, namespace: str) -> Generations:
        return Generations(self.online, namespace)

    def compile(self) -> Plan:
        """The plan that the `.feat` files describe now."""
        from featurectl.compiler.binder import compile_files
        from featurectl.dsl.files import read_files

        return compile_files(read_files(self.workspace.root))

    def applied(self) -> Applied:
        applied = self.registry.current()
        if not applied.version:
            hint = "run `featurectl apply` there, or name the project's folder with `-C DIR`"
            raise NotFoundError(f"no plan has been applied in {self.workspace.root}", hint)
        return applied

    def close(self) -> None:
        self.registry.close()
        for name in ("logs", "online"):
            if name in vars(self):
                vars(self).pop(name).close()
