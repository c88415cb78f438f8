"""The manual agrees with the code."""

import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from pinfold.cli import COMMANDS, make_app
from pinfold.gateway.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: str(path.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def anchors(text):
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.+)", text, re.M)}


def test_the_reference_is_what_the_code_generates():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    stale = [path.name for path, text in generated.items() if PAGES.get(path) != text]
    assert stale == [], "run `python docs/generate.py`"


@each_page
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(PAGES[target]), f"{name}#{anchor}"


@each_page
def test_every_config_example_is_valid(page):
    for block in blocks(page, "toml"):
        Settings(**tomllib.loads(block))


@each_page
def test_every_command_example_has_real_commands_and_flags(page):
    root = get_command(make_app(loaded=COMMANDS))
    for block in blocks(page, "sh"):
        for line in re.findall(r"^(?:uv run )?pinfold (.+)", block.replace("\\\n", " "), re.M):
            command, words = root, shlex.split(line.partition(" | ")[0], comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if word.startswith("--")} <= known, line
