"""Writes docs/reference from the code. Usage: python docs/generate.py. A test checks that the pages are current."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from typer.main import get_command

from pinfold.api.app import create_app
from pinfold.cli import COMMANDS, make_app
from pinfold.core.events import EVENT_TYPES
from pinfold.core.pin import GuardSpec
from pinfold.core.prices import Price
from pinfold.core.profile import Profile
from pinfold.gateway.settings import BackendSettings, ConfiguredPin, Settings

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by docs/generate.py. Change the code, not this page. -->"

SETTINGS_INTRO = """A flag outranks a `PINFOLD_*` variable, which outranks the config file, which outranks a
`PINFOLD_DEFAULT_*` variable. The file is `--config`, else
`PINFOLD_CONFIG`, else `./pinfold.toml`. In a variable, a list of words has commas and a table is JSON. A bad value, or
an unknown name in the file, stops the gateway and is named. Relative paths start from the working folder."""
COMMANDS_INTRO = """`-h` explains each flag. Commands on the log and on pins
[need no server](../operations.md#your-data). For a gateway elsewhere they take `--url` and `--key`, or `PINFOLD_URL`
and `PINFOLD_KEY`. A command exits with 0 for success, 1 if what it checks does not hold, and 2 if it could not run."""
EVENTS_INTRO = """An event has `id`, `type`, `created_at`, `conversation`, `turn`, `actor`, `reason`, `refs`,
`tokens_before`, `tokens_after`, `data`, `previous` and `digest`. Its stored row holds no text of a conversation and no
id that a client chose. A `request.*` change is logged when it starts or changes on a branch, not on every turn. Under
`observe`, `data.observed` marks what was not really done. New types and new keys in `data` may be added."""
ROUTES_INTRO = """These need an admin key as a bearer token, and `/openapi.json` has their types. A list is
`{"data": [...], "has_more": bool}`, and takes `limit` (up to 1,000) and `after`, the last `id` seen. Percent-encode ids
in paths. The ref `m12` is message 12 of a branch, counting from 0 after the leading system messages, with hidden rounds
included. `m12:40-60` is a range of its lines, and `m12@TURN` is that of an older branch."""
SHARED_FLAGS = ("--url", "--key", "--help")


def table(head, rows):
    lines = [head, ["---"] * len(head), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def first_paragraph(text):
    return " ".join((text or "").strip().split("\n\n")[0].split())


def setting_row(name, field):
    assert field.description, f"the setting {name} needs a description"
    unset = field.default_factory or field.default in (None, [], {}, "")
    default = "required" if field.is_required() else "" if unset else f"`{json.dumps(field.default)}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    unnamed = any(choice not in field.description for choice in choices)
    return f"`{name}`", default, field.description + (f" One of {', '.join(choices)}." if unnamed else "")


def settings():
    models = {
        "": Settings,
        "[profiles.NAME]": Profile,
        "[[backends]]": BackendSettings,
        '[prices."MODEL"]': Price,
        "[[pins]]": ConfiguredPin,
        "[pins.guard]": GuardSpec,
    }
    yield from ("# Settings", SETTINGS_INTRO)
    for heading, model in models.items():
        if heading:
            yield f"## `{heading}`"
        yield table(["Setting", "Default", "Meaning"], [setting_row(*each) for each in model.model_fields.items()])


def leaf_commands(command, words):
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaf_commands(inner, [*words, name])


def commands():
    rows = []
    for name, command in leaf_commands(get_command(make_app(loaded=COMMANDS)), ["pinfold"]):
        arguments = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
        flags = [max(each.opts, key=len) for each in command.params if each.param_type_name == "option"]
        listed = " ".join(f"`{flag}`" for flag in flags if flag not in SHARED_FLAGS)
        rows.append((f"`{' '.join([name, *arguments])}`", first_paragraph(command.short_help or command.help), listed))
    yield from ("# Commands", COMMANDS_INTRO, table(["Command", "Meaning", "Flags"], rows))


def events():
    yield from ("# Events", EVENTS_INTRO)
    yield table(["Type", "Meaning"], [(f"`{name}`", meaning) for name, meaning in EVENT_TYPES.items()])


def routes():
    yield from ("# Management routes", ROUTES_INTRO)
    rows = []
    for path, methods in create_app(None).openapi()["paths"].items():
        for method, route in methods.items() if path.startswith("/api/") else ():
            queries = [each["name"] for each in route.get("parameters", ()) if each["in"] == "query"]
            query = "&".join(name for name in queries if name not in ("limit", "after"))
            address = path.removeprefix("/api/v1") + (f"?{query}" if query else "")
            rows.append((f"`{method.upper()} {address}`", first_paragraph(route.get("description"))))
    yield table(["Under `/api/v1`", "Meaning"], rows)


def pages():
    """Each page's text, by its path."""
    makers = (settings, commands, events, routes)
    return {FOLDER / f"{make.__name__}.md": "\n\n".join([NOTICE, *make()]) + "\n" for make in makers}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
