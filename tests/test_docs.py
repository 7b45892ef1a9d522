"""The examples in the README and the docs run, and the reference pages leave nothing out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from featurectl.cli import app
from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.functions import FUNCTIONS
from featurectl.demo.starter import write_starter
from featurectl.settings import Settings
from tests.conftest import definitions, write_project

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "feat") or blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, applied, folder, monkeypatch):
    if written := blocks(page, "feat"):
        store = applied("\n".join(written))
        assert (store.status().version, [one for one in store.test() if not one.passed]) == (1, [])
    else:
        write_starter(folder)
    monkeypatch.chdir(folder)
    for program in blocks(page, "python"):
        assert "assert " in program
        exec(program, {})


def test_links_lead_somewhere():
    links = [page.parent / target for page in PAGES for target in re.findall(r"\]\(([\w/.-]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_every_function_command_flag_and_setting_is_documented():
    language, commands = ((ROOT / "docs" / name).read_text() for name in ("language.md", "commands.md"))
    assert [name for name in [*AGGREGATES, *FUNCTIONS] if name.removeprefix("unary ") not in language] == []
    found = typer.main.get_command(app).commands
    every = [inner for command in found.values() for inner in getattr(command, "commands", {0: command}).values()]
    flags = [p.opts for command in every for p in command.params if p.opts[0].startswith("-")]
    assert [name for name in [*found, *Settings.model_fields] if f"`{name}" not in commands] == []
    assert [spellings for spellings in flags if not any(flag in commands for flag in spellings)] == []


def test_the_contributors_aggregate_needs_only_its_module(tmp_path):
    [module] = blocks(ROOT / "docs" / "contributing.md", "py")
    (tmp_path / "top_distinct.py").write_text(module)
    events = " ".join(f'{{ k = "a", x = {x}, t = "2025-01-0{day}" }}' for day, x in enumerate((3, -1, 3, -2), 1))
    test = f'test "t" {{ given events {events} at "2025-01-09" expect v(k = "a") {{ f = [3, -1] }} }}'
    write_project(tmp_path, definitions("f = top_distinct(x, 2) over 30d") + test)
    script = (
        "import featurectl, top_distinct; from featurectl.compiler.aggregates import AGGREGATES\n"
        "AGGREGATES['top_distinct'], = top_distinct.AGGREGATES\n"
        "assert [one.passed for one in featurectl.FeatureStore().test()] == [True]"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
