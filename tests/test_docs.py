"""The examples in the README and the docs run, and the reference pages leave nothing out."""

import re
from pathlib import Path

import pytest
import typer

from featurectl.cli import app
from featurectl.compiler.aggregates import AGGREGATES
from featurectl.compiler.functions import FUNCTIONS
from featurectl.demo.starter import write_starter
from featurectl.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "feat") or blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, applied, folder, monkeypatch):
    if definitions := blocks(page, "feat"):
        assert applied("\n".join(definitions)).status().version == 1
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
