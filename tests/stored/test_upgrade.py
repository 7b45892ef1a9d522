"""A project whose rows are in format 1 is served before, while and after they are replaced."""

import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path
from threading import Event

import pytest

from featurectl import FeatureStore
from featurectl.online.stores.base import Listing, Writes
from featurectl.project import Project
from tests.conftest import at, values
from tests.stored.contents import PUSHED, REQUEST, SECOND, VALUES


def generation_of(project):
    """Returns the view's head, the prefix of its rows, and the rows by key."""
    applied = project.applied()
    generations = project.generations(applied.namespace)
    [head] = generations.heads(applied.plan.views)
    prefix = generations.row_prefix(head.generation.id)
    keys = sorted(chain.from_iterable(project.online.scan(prefix)))
    return head, prefix, dict(zip(keys, project.online.read(keys), strict=True))


def formats(folder):
    """Returns the format of the head, and that of each row."""
    with closing(Project(folder)) as project:
        head, _, rows = generation_of(project)
    return head.generation.format, [row[0] for row in rows.values()]


def move_to_redis(folder, url):
    with closing(Project(folder)) as on_sqlite:
        head, prefix, rows = generation_of(on_sqlite)
        roster_key = on_sqlite.generations(on_sqlite.applied().namespace).roster_key
        [roster] = on_sqlite.online.read([roster_key])
    (folder / "featurectl.toml").write_text(f'online_url = "{url}"\n')
    with closing(Project(folder)) as on_redis:
        on_redis.online.open_list(prefix)
        on_redis.online.write(Writes(list(rows), list(rows.values()), listing=Listing(prefix, list(rows), [180, 120])))
        on_redis.online.write(Writes([head.key, roster_key], [head.stored, roster]))


@pytest.fixture
def released(folder, online_url, monkeypatch):
    monkeypatch.setenv("FEATURECTL_LOG_SAMPLE_RATE", "0")
    with tarfile.open(Path(__file__).with_name("1.tar.gz")) as archive:
        archive.extractall(folder.parent, filter="data")
    if online_url.startswith("redis"):
        move_to_redis(folder, online_url)
    assert formats(folder) == (1, [1, 1])
    return folder


def served(store):
    return values(store.get_online_features("s", REQUEST, at(SECOND)))


@pytest.mark.parametrize("remedy", ["materialize", "apply"])
def test_the_rows_are_replaced_under_lookups(released, remedy):
    def look_up(store):
        answers = [served(store)]
        while not is_over.wait(0.002):
            answers.append(served(store))
        return [*answers, served(store)]

    is_over = Event()
    with (
        FeatureStore(released) as store,
        FeatureStore(released) as far,
        FeatureStore(released, collocate=["v"]) as near,
    ):
        assert served(far) == served(near) == VALUES
        [problem] = store.status().problems
        assert "featurectl materialize" in problem
        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(look_up, reader) for reader in (far, near)]
            try:
                getattr(store, remedy)()
            finally:
                is_over.set()
        for reader in readers:
            assert all(answer == VALUES for answer in reader.result())
        assert store.status().problems == []
        assert formats(released) == (2, [2, 2])
        assert not any(report.rebuilt for report in store.materialize())


def test_a_push_changes_its_own_rows_in_place_and_leaves_the_rest_to_materialize(released):
    with FeatureStore(released) as store:
        store.push("events", [PUSHED[0] | {"id": "4"}])
        assert formats(released) == (1, [2, 1])
        mixed = served(store)
        assert (mixed[0][:2], mixed[1:]) == ((3, 6), VALUES[1:])
        store.materialize()
        assert formats(released) == (2, [2, 2])
        assert served(store) == mixed
