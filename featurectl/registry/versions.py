"""Reads and switches the applied plan."""

import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from featurectl.compiler import times
from featurectl.compiler.plan import Plan
from featurectl.compiler.stored import dump_plan, load_plan
from featurectl.errors import ConflictError, StoreError
from featurectl.settings import sqlite_path
from featurectl.sqlite import Connections
from featurectl.workspace import Workspace

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_REMOTE_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Applied:
    version: int
    """Counts from 1. Version 0 is the empty plan of a project that has never been applied."""
    namespace: str
    """Random for each project, so that a new one never reads rows that an old one left in a shared store."""
    plan: Plan
    applied_at: int | None = None


class Registry:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._project = workspace.settings.project
        self._path = sqlite_path(workspace.settings.registry_url, workspace.root)
        self._sqlite = Connections(self._path) if self._path else None
        self._ready = False
        self._applied = Applied(0, "", Plan())
        self._checked = float("-inf")

    def current(self) -> Applied:
        rows = self._query("SELECT version, namespace FROM featurectl_projects WHERE project = :project")
        version, namespace = rows[0] if rows else (0, "")
        applied = self._applied
        if (version, namespace) != (applied.version, applied.namespace):
            query = "SELECT plan, applied_at FROM featurectl_plans WHERE project = :project AND version = :version"
            stored = self._query(query, version=version)
            applied = (
                Applied(version, namespace, load_plan(stored[0][0]), stored[0][1])
                if stored
                else Applied(0, namespace, Plan())
            )
            self._applied = applied
        return applied

    def recent(self) -> Applied:
        """For lookups: a registry across the network is asked at most once a second."""
        if self._sqlite or not self._applied.version:
            return self.current()
        if time.monotonic() - self._checked > _REMOTE_POLL_SECONDS:
            self._checked = time.monotonic()
            return self.current()
        return self._applied

    def create(self) -> str:
        """Makes the tables and the project's entry if they are missing. Returns the project's namespace."""
        from sqlalchemy.exc import IntegrityError

        from featurectl.registry import tables

        with self._workspace.lock("registry"), self._transaction() as connection:
            tables.metadata.create_all(connection)
        if not self.current().namespace:
            with self._transaction() as connection:
                try:
                    connection.execute(
                        tables.projects.insert().values(
                            project=self._project, namespace=secrets.token_hex(4), version=0
                        )
                    )
                except IntegrityError:
                    connection.rollback()
        return self.current().namespace

    def switch(self, base: int, plan: Plan) -> Applied:
        """Makes `plan` the version after `base`, in one transaction with its entries in Feast's registry."""
        from featurectl.registry import feast, tables

        projects = tables.projects
        with self._transaction() as connection:
            unmoved = (projects.c.project == self._project) & (projects.c.version == base)
            if not connection.execute(projects.update().where(unmoved).values(version=base + 1)).rowcount:
                raise overtaken()
            row = {"project": self._project, "version": base + 1, "plan": dump_plan(plan), "applied_at": times.now()}
            connection.execute(tables.plans.insert().values(row))
            feast.publish(connection, self._project, plan)
        return self.current()

    def republish(self, applied: Applied) -> None:
        """Restores Feast's entries, which `feast apply` on the same project deletes."""
        from featurectl.registry import feast, tables

        projects = tables.projects
        with self._transaction() as connection:
            # The update changes nothing, but holds the row, so that no newer plan's entries are overwritten.
            unmoved = (projects.c.project == self._project) & (projects.c.version == applied.version)
            if connection.execute(projects.update().where(unmoved).values(version=applied.version)).rowcount:
                feast.publish(connection, self._project, applied.plan)

    def close(self) -> None:
        if self._sqlite:
            self._sqlite.close()

    def _query(self, sql: str, **params: object) -> list[Any]:
        """Every lookup comes through here, so SQLite is read without the cost of SQLAlchemy."""
        params["project"] = self._project
        if self._sqlite is None or self._path is None:
            from sqlalchemy import inspect, text

            with self._transaction() as connection:
                self._ready = self._ready or inspect(connection).has_table("featurectl_projects")
                return list(connection.execute(text(sql), params)) if self._ready else []
        self._ready = self._ready or self._path.exists()
        try:
            return self._sqlite.get().execute(sql, params).fetchall() if self._ready else []
        except sqlite3.Error as error:
            if "no such table" in str(error):
                return []
            raise _failed(error) from None

    @cached_property
    def _engine(self) -> "Engine":
        from sqlalchemy import NullPool, create_engine

        return create_engine(self._workspace.database_url(self._workspace.settings.registry_url), poolclass=NullPool)

    @contextmanager
    def _transaction(self) -> Iterator["Connection"]:
        from sqlalchemy.exc import SQLAlchemyError

        try:
            with self._engine.begin() as connection:
                yield connection
        except (SQLAlchemyError, ModuleNotFoundError) as error:
            raise _failed(getattr(error, "orig", error)) from None


def overtaken() -> ConflictError:
    return ConflictError(
        "another `apply` switched the plan first, so this one changed nothing",
        "run `featurectl plan` to see what is left to do, then apply again",
    )


def _failed(cause: BaseException) -> StoreError:
    return StoreError(f"the registry failed: {cause}", "check the setting `registry_url`, its driver and its database")
