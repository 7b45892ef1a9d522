"""Generations in several online stores. Each store has its own heads and roster, and they share the ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from featurectl.compiler.plan import View
from featurectl.online.generations import Advance, Generations, Head
from featurectl.online.store import MAIN, OnlineStore, Writes


class Mirrors(Generations):
    """A view counts as built only if every store has it at the same place. Otherwise it is built again, for all."""

    def __init__(self, stores: Mapping[str, OnlineStore], namespace: str) -> None:
        super().__init__(stores[MAIN], namespace)
        self.each = {name: Generations(store, namespace) for name, store in stores.items()}

    def write(self, rows: Writes) -> None:
        for one in self.each.values():
            one.write(rows)

    def heads(self, views: Sequence[View]) -> list[Head]:
        return [
            replace(main, generation=main.generation if all(h == main for h in others) else None, others=tuple(others))
            for main, *others in zip(*(one.heads(views) for one in self.each.values()), strict=True)
        ]

    def enrol(self, view: View, generation_id: str) -> None:
        for one in self.each.values():
            one.enrol(view, generation_id)

    def enrolled(self) -> set[str]:
        return set.intersection(*(one.enrolled() for one in self.each.values()))

    def advance(self, advances: Sequence[Advance]) -> bool:
        """The main store settles a race between writers."""
        main, *others = self.each.values()
        return main.advance(advances) and all(
            one.advance([replace(advance, head=advance.head.others[number]) for advance in advances])
            for number, one in enumerate(others)
        )

    def collect(self, views: Collection[View]) -> int:
        return max([one.collect(views) for one in self.each.values()])


def generations_in(stores: Mapping[str, OnlineStore], namespace: str) -> Generations:
    return Mirrors(stores, namespace) if len(stores) > 1 else Generations(stores[MAIN], namespace)
