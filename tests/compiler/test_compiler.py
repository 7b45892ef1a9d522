"""What the compiler makes of sound files: plans, versions, layouts and diffs."""

import json

import pytest

from featurectl import StoreError
from featurectl.compiler.binder import compile_files
from featurectl.compiler.diff import diff
from featurectl.compiler.layout import layout_of
from featurectl.compiler.stored import dump_plan, load_plan
from featurectl.compiler.times import format_duration
from featurectl.dsl.diagnostics import File
from featurectl.dsl.files import read_files
from tests.conftest import SOURCE, definitions
from tests.support.scenarios import Scenario


def plan_of(*texts):
    return compile_files([File(f"{index}.feat", text) for index, text in enumerate(texts)])


def view_of(features):
    return plan_of(definitions(features)).view("v")


@pytest.mark.parametrize(
    ("window", "step"),
    [("10s", "1s"), ("119s", "1s"), ("2m", "5s"), ("1h", "1m"), ("1d", "1h"), ("7d", "6h"), ("30d", "1d")],
)
def test_default_step(window, step):
    assert format_duration(view_of(f"f = count() over {window}").feature("f").window.step) == step


def test_a_list_of_windows_names_each_feature_as_written():
    view = view_of("a = count() over [60m, 1d step 5m]  b = count() over [1h]  c = count() over 2000s step 1s")
    assert [feature.name for feature in view.features] == ["a_60m", "a_1d", "b_1h", "c"]


def test_only_the_listed_words_are_reserved_and_line_breaks_mean_nothing():
    text = """
    entity entity { by: string }
    source source { by: string source: int view: int from: int count: int `if`: int `a b`: int time: timestamp @time }
    view view from source by entity { use = sum(source + view) input = sum(from * count) with = last(`if` - `a b`) }
    service service { input input: int use view.use, view.with use view.* as from with by = source
                      use = input + view.input with = use + from.with }
    """
    plan = plan_of(text)
    outputs = ["view__use", "view__with", "from__use", "from__input", "from__with", "use", "with"]
    assert [output.name for output in plan.service("service").outputs] == outputs
    assert plan == plan_of(text.replace("\n", " ")) == plan_of(text.replace(" ", "\n").replace("a\nb", "a b"))


def test_files_are_read_in_any_order_and_hidden_ones_are_not(tmp_path):
    for name, text in {
        "a.feat": definitions("f = count()", ""),
        "sub/z.feat": SOURCE,
        ".x/b.feat": "?",
        ".c.feat": "?",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert compile_files(read_files(tmp_path)) == plan_of(definitions("f = count()"))


def test_a_views_version_and_layout_follow_its_meaning_not_its_text():
    view = view_of("a = sum(x) where x > 1 over 1h  b = max(n) over 1h")
    same = view_of("b = max((n)) over 60m step 1m  # why\n a = sum(`x`) where x > 1.0 over 1h")
    assert (view.version, layout_of(view)) == (same.version, layout_of(same))
    others = ["sum(x) where x > 2 over 1h", "avg(x) where x > 1 over 1h", "sum(x) where x > 1 over 1h step 5m"]
    assert len({view.version, *(view_of(f"a = {other}  b = max(n) over 1h").version for other in others)}) == 4


def test_features_share_states_and_a_plain_count_needs_none():
    [series] = layout_of(view_of("c = count() over 1h  s = sum(x) over 1h  a = avg(x) over 30m step 1m")).series
    assert (series.width, series.offsets) == (5, {"c": 1, "s": 2, "a": 2})


def test_a_stored_plan_comes_back_equal_and_a_newer_one_is_refused():
    plan = plan_of(Scenario(1).text + f"service deep {{ input x: int  y = x{' + 1' * 99} }}")
    loaded = load_plan(dump_plan(plan))
    assert loaded == plan
    assert [view.version for view in loaded.views] == [view.version for view in plan.views]
    with pytest.raises(StoreError, match="format version 3"):
        load_plan(json.dumps({"format": 3}))


def test_diff():
    old = plan_of(definitions("a = sum(x) over 1h  b = count()") + "service gone { use v.a }")
    new = plan_of(definitions("a = sum(x) over 2h  b = count()"))
    assert diff(old, old) == ()
    changed, removed = diff(old, new)
    assert (changed.name, changed.builds, changed.destructive) == ("v", True, False)
    assert changed.lines == ("- a = sum(x) over 1h", "+ a = sum(x) over 2h")
    assert (removed.action, removed.name, removed.destructive) == ("remove", "gone", True)
