"""Binds syntax trees into a Plan, or reports everything that is wrong with them."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from featurectl.compiler.binder.scope import Faults, Names, check_name
from featurectl.compiler.binder.services import bind_service
from featurectl.compiler.binder.sources import bind_entity, bind_source
from featurectl.compiler.binder.views import bind_view
from featurectl.compiler.plan import Plan
from featurectl.dsl import syntax
from featurectl.dsl.diagnostics import CompileError, File
from featurectl.dsl.parser import parse

_Node = TypeVar("_Node", bound=syntax.Declaration)
_Bound = TypeVar("_Bound")


def compile_files(files: Iterable[File]) -> Plan:
    parsed = [parse(file) for file in files]
    faults = Faults([diagnostic for file in parsed for diagnostic in file.diagnostics])
    broken = {name for file in parsed for name in file.broken}

    def bind_all(kind: type[_Node], plural: str, bind: Callable[[_Node], _Bound]) -> Names[_Bound]:
        names: Names[_Bound] = Names(kind.__name__.lower(), plural, broken=broken)
        for node in (node for file in parsed for node in file.declarations if isinstance(node, kind)):
            with faults:
                check_name(node.name)
            with faults:
                names.declare(node.name)
                names.bound[node.name.text] = bind(node)
        return names

    entities = bind_all(syntax.Entity, "entities", lambda node: bind_entity(node, faults))
    sources = bind_all(syntax.Source, "sources", lambda node: bind_source(node, faults))
    views = bind_all(syntax.View, "views", lambda node: bind_view(node, entities, sources, faults))
    services = bind_all(syntax.Service, "services", lambda node: bind_service(node, views, faults))
    if faults.diagnostics:
        raise CompileError(faults.diagnostics)
    return Plan(
        entities.sorted(),
        tuple(bound.source for bound in sources.sorted()),
        tuple(bound.view for bound in views.sorted()),
        services.sorted(),
    )
