"""The plan as a graph, and how its sources' origins are stored."""

import json

import pytest

from featurectl.compiler.graph import Graph, Node
from featurectl.compiler.render import render
from featurectl.compiler.stored import dump_plan, load_plan
from featurectl.dsl.files import read_files
from featurectl.dsl.formatter import format_files
from featurectl.project import Project
from tests.conftest import write_project

SHOP = """
entity user { user_id: string }
source orders from kafka "shop.orders" { user_id: string  t: timestamp @time }
source visits from iceberg "web.visits" { user_id: string  t: timestamp @time }
source notes { user_id: string  t: timestamp @time }
view buying from orders by user { n = count() }
view browsing from visits by user { n = count() }
service both { use buying.*  use browsing.* }
service buyers { use buying.*  use buying.* as friend with user_id = friend_id }
"""


@pytest.fixture
def plan(folder):
    return Project(write_project(folder, SHOP)).compile()


def test_a_node_comes_after_all_that_it_reads():
    a, b, c, d = (Node("source", name) for name in "abcd")
    assert Graph({a: [c], b: [], c: [d], d: []}).in_order() == [d, c, a, b]


def test_a_change_touches_all_that_is_downstream(plan):
    touched = plan.graph.touched_by(Node("source", "visits"))
    assert touched == {("source", "visits"), ("view", "browsing"), ("service", "both")}
    assert [view.name for view in plan.views_fed_by("orders")] == ["buying"]
    assert plan.views_fed_by("notes") == []


def test_a_view_that_is_read_twice_is_one_input(plan):
    assert plan.views_read_by(plan.service("buyers")) == [plan.view("buying")]
    assert [source.name for source in plan.sources_read_by(plan.service("both"))] == ["orders", "visits"]


def test_the_origins_of_a_plan_in_format_1_are_migrated(plan):
    stored = json.loads(dump_plan(plan))["plan"]
    for source, address in zip(stored["sources"], [{}, {"topic": "shop.orders"}, {"table": "web.visits"}], strict=True):
        source.pop("origin", None)
        source |= address
    assert load_plan(json.dumps({"format": 1, "plan": stored})) == plan


def test_roles_and_connections_are_stored_formatted_and_shown(folder):
    text = 'source via from postgres "shop.orders" via via {b: int@key a: int @key t: timestamp@time@changed}'
    plan = Project(write_project(folder, text)).compile()
    assert load_plan(dump_plan(plan)) == plan
    [source] = plan.sources
    assert (source.key, source.origin.connection) == (("a", "b"), "via")
    header = 'source via from postgres "shop.orders" via via'
    columns = ["b: int @key", "a: int @key", "t: timestamp @time @changed"]
    assert render(source, plan.about(source)) == [header, *columns]
    [formatted] = format_files(read_files(folder))
    assert [line.strip() for line in formatted.splitlines()] == [header + " {", *columns, "}"]
