"""`pinfold pin` and `pinfold holds`"""

import json
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any, Literal

import typer

from pinfold.cli.client import ManagementClient, connect, segment
from pinfold.cli.options import AsJson, DatabaseUrl, Key, OwnConfig, Url, fail, printable, setting_up
from pinfold.cli.project import name_of, named_by, read_files
from pinfold.cli.reading import one_line, print_json
from pinfold.core.pin import MAX_PIN_CHARACTERS, Action, Guard, Kind, Placement

_EXPIRY = "a span such as 90m, 12h or 7d, an ISO 8601 time (UTC unless it has a zone), or `never`"
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}

command = typer.Typer()

Id = Annotated[str, typer.Argument(help="The pin's id.")]
User = Annotated[str | None, typer.Option(help="Only for this user.")]
Project = Annotated[str | None, typer.Option(help="Only for this project: a folder, such as `.`, or a name.")]
Conversation = Annotated[str | None, typer.Option(help="Only for this conversation.")]
Expires = Annotated[str | None, typer.Option(help=f"When it ends: {_EXPIRY}.")]
Place = Annotated[Placement | None, typer.Option(help="`tail` for state that changes often. Default: system.")]
Tool = Annotated[
    str | None, typer.Option(help="Guard these tools: names or globs. Without --allow they are forbidden.")
]
Allow = Annotated[str | None, typer.Option(help="A JSON Schema that the tool's arguments must satisfy.")]
Command = Annotated[str | None, typer.Option(help="Guard this command in any shell tool, such as `git push`.")]
Glob = Annotated[str | None, typer.Option(help="Guard these files against change: a glob, such as `exports/**`.")]
OnBreach = Annotated[
    Action | None,
    typer.Option(help="`confirm` asks the user about such a call, and `approve` an admin. Default: block."),
]
File = Annotated[Path | None, typer.Option(help="Read the text from this UTF-8 file; `-` is standard input.")]
Name = Annotated[str | None, typer.Option(help="Adding a pin of the same name and scope makes a new version of it.")]
Force = Annotated[bool, typer.Option("--force", help="Save it even if it does not fit the window.")]


def _text(given: str | None, file: Path | None) -> str | None:
    """A pin's text, from the argument or a file. A file's last line break is not part of it."""
    if file is None:
        return given
    if given is not None:
        fail("Give the text or --file, not both.")
    from_input = str(file) == "-"
    name = "Standard input" if from_input else file
    try:
        with open(sys.stdin.fileno() if from_input else file, encoding="utf-8-sig", closefd=not from_input) as source:
            text = source.read(MAX_PIN_CHARACTERS + 2).removesuffix("\n")
    except OSError as error:
        fail(f"{name} cannot be read: {error.strerror}.")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        fail(f"{name} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > MAX_PIN_CHARACTERS:
        fail(f"{name} has more than a pin's limit of {MAX_PIN_CHARACTERS:,} characters.")
    return text


def _check_size(client: ManagementClient, pin: dict[str, Any], force: bool, replaces: str | None = None) -> None:
    size = client.send("POST", "/pins/size", pin, replaces=replaces).json()
    if size["fits"] is False and not force:
        fail(f"{size['warning']} Nothing was saved. Shorten it, or give --force.")
    if size["warning"]:
        print(f"pinfold: warning: {size['warning']}", file=sys.stderr)


def _expiry(text: str) -> str | None:
    """Reads `--expires`. A time in the past is refused, as it would add a pin that no prompt ever has."""
    if text == "never":
        return None
    now = datetime.now(UTC)
    if span := re.fullmatch(r"(\d{1,5}) ?([mhd])", text.strip()):
        return (now + timedelta(**{_UNITS[span[2]]: int(span[1])})).isoformat()
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        fail(f"--expires takes {_EXPIRY}.")
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if moment <= now:
        fail(f"--expires is in the past: it is now {now:%Y-%m-%dT%H:%MZ}.")
    return moment.isoformat()


def _fields(expires: str | None, **plain: Any) -> dict[str, Any]:
    fields = {name: value for name, value in plain.items() if value is not None}
    if expires:
        fields["expires_at"] = _expiry(expires)
    return fields


def _guard(
    tool: str | None, allow: str | None, command: str | None, path: str | None, action: Action | None
) -> dict[str, Any] | None:
    given = {"tool": tool, "command": command, "path": path, "action": action}
    guard: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if allow and not tool:
        fail("--allow needs --tool.")
    if tool:
        try:
            guard["allow"] = json.loads(allow or "false")
        except ValueError as error:
            fail(f"--allow is not JSON: {error}.")
    return guard or None


def _print(pin: dict[str, Any]) -> None:
    facts = [f"v{pin['version']}", pin["kind"], pin["source"]]
    facts += [f"{name} {pin[name]}" for name in ("name", "project", "user", "conversation") if pin[name]]
    facts += [f"from {pin['config_file']}"] if pin["config_file"] else []
    facts += [f"until {pin['expires_at']}"] if pin["expires_at"] else []
    if guard := pin["guard"] and Guard.of(pin["guard"]):
        facts.append(f"guards {guard.subject}" + ("" if guard.action == "block" else f" ({guard.action})"))
    facts += ["at the tail"] * (pin["placement"] == "tail") + [pin["status"]] * (pin["status"] != "active")
    print(one_line(f"{pin['id']}  {', '.join(facts)}"))
    print(indent(printable(pin["text"]), "    "))
    if pin["guard_fault"]:
        print("    " + one_line(f"Warning: its guard may not hold: {pin['guard_fault']}."))


def _show(pin: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(pin)
    else:
        _print(pin)


@command.command()
def add(
    text: Annotated[str | None, typer.Argument(help="Sent verbatim in every prompt.")] = None,
    file: File = None,
    name: Name = None,
    kind: Annotated[Kind, typer.Option(help="Labels and orders the pin.")] = "policy",
    project: Project = None,
    user: User = None,
    conversation: Conversation = None,
    expires: Expires = None,
    placement: Place = None,
    tool: Tool = None,
    allow: Allow = None,
    command: Command = None,
    path: Glob = None,
    action: OnBreach = None,
    force: Force = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Add a registry pin, by default for the whole tenant."""
    if (text := _text(text, file)) is None:
        fail("Give the pin's text, or --file.")
    scope = {"project": named_by(project), "user": user, "conversation": conversation}
    guard = _guard(tool, allow, command, path, action)
    body = _fields(expires, guard=guard, text=text, name=name, kind=kind, placement=placement, **scope)
    client = connect(url, key, database, config)
    _check_size(client, body, force)
    _show(client.send("POST", "/pins", body).json(), as_json)


@command.command("list")
def list_pins(
    project: Project = None,
    user: Annotated[str | None, typer.Option(help="Those that apply to this user.")] = None,
    conversation: Annotated[str | None, typer.Option(help="Those that apply to this conversation.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """List the active pins of every source."""
    pins = list(
        connect(url, key, database, config).every(
            "/pins", project=named_by(project), user=user, conversation=conversation
        )
    )
    if as_json:
        print_json(pins)
        return
    for pin in pins:
        _print(pin)
    if not pins:
        print('No active pins. Add one with: pinfold pin add "TEXT"')


@command.command()
def update(
    pin: Id,
    text: Annotated[str | None, typer.Argument(help="The new text.")] = None,
    file: File = None,
    kind: Annotated[Kind | None, typer.Option(help="The new kind.")] = None,
    expires: Expires = None,
    placement: Place = None,
    tool: Tool = None,
    allow: Allow = None,
    command: Command = None,
    path: Glob = None,
    action: OnBreach = None,
    force: Force = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Make a new version of a registry pin, with what is given changed."""
    guard = _guard(tool, allow, command, path, action)
    if not (body := _fields(expires, guard=guard, text=_text(text, file), kind=kind, placement=placement)):
        fail("Give a new text, or an option to change.")
    client, route = connect(url, key, database, config), f"/pins/{segment(pin)}"
    current = client.get(route)
    if guard and (old := current["guard"]):
        body["guard"] = (old if guard.keys() == {"action"} else {"action": old.get("action", "block")}) | guard
    if "text" in body:
        _check_size(
            client, {name: current[name] for name in ("kind", "project", "user", "conversation")} | body, force, pin
        )
    _show(client.send("PUT", route, body).json(), as_json)


@command.command("test")
def test_call(
    call: Annotated[str, typer.Argument(help="A shell command or, with --tool, that tool's arguments as JSON.")],
    tool: Annotated[str | None, typer.Option(help="Test a call of this tool.")] = None,
    rule: Annotated[list[str] | None, typer.Option(help="Also test it against this sentence, as if typed.")] = None,
    project: Annotated[str | None, typer.Option(help="A folder or a project's name. Default: this folder.")] = None,
    user: Annotated[str | None, typer.Option(help="Include this user's guards.")] = None,
    conversation: Annotated[str | None, typer.Option(help="Include this conversation's guards.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Show what the guards would say to a command. Nothing is run."""
    body: dict[str, Any] = {"tool": tool, "arguments": call} if tool else {"command": call}
    body |= {"rules": rule or [], "project": named_by(project), "user": user, "conversation": conversation}
    if (folder := Path(project or ".").expanduser()).is_dir():
        with setting_up():  # only a run in that folder sends the pins of its files
            pins = [pin for file in read_files(folder, "", trusted=())[0] for pin in file.pins if pin.guard]
        drafts = [pin.model_dump(mode="json", include={"kind", "text", "guard"}) for pin in pins]
        body |= {"project": name_of(folder), "folder": str(folder.resolve()), "pins": drafts}
    verdict = connect(url, key, database, config).send("POST", "/check", body).json()
    if as_json:
        print_json(verdict)
        return
    print(one_line(f"{verdict['verdict']}: {verdict['reason']}."))
    if verdict["text"]:
        print(indent(printable(verdict["text"]), "    ") + (f"  ({verdict['pin']})" if verdict["pin"] else ""))


@command.command()
def release(
    pin: Id,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Release a pin of any source."""
    _show(connect(url, key, database, config).send("DELETE", f"/pins/{segment(pin)}").json(), as_json)


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold holds`


def holds_command(
    action: Annotated[Literal["list", "approve", "deny"], typer.Argument(help="What to do.")] = "list",
    hold: Annotated[str | None, typer.Argument(help="The id of the hold to approve or deny.")] = None,
    conversation: Conversation = None,
    ended: Annotated[bool, typer.Option("--ended", help="Also list those that no longer wait.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """List the calls that wait for a go-ahead, or approve or deny one."""
    if (action == "list") != (hold is None):
        fail("Write `pinfold holds` to list them, and `pinfold holds approve ID` or `pinfold holds deny ID` to decide.")
    client = connect(url, key, database, config)
    if hold is None:
        holds = list(client.every("/holds", conversation=conversation, ended=ended))
    else:
        holds = [client.send("POST", f"/holds/{segment(hold)}/{action}").json()]
    if as_json:
        print_json(holds if hold is None else holds[0])
    else:
        print("\n".join(map(_hold_lines, holds)) or "No call is waiting.")


def _hold_lines(hold: dict[str, Any]) -> str:
    whom = "an admin" if hold["action"] == "approve" else "its user"
    until = f"{datetime.fromisoformat(hold['expires_at']):%Y-%m-%d %H:%M} UTC"
    status = f"waits for {whom} until {until}" if hold["status"] == "waiting" else hold["status"]
    calls = (f"{call['call']}\nRule: {call['rule']}\nWhy: {call['cause']}." for call in hold["calls"])
    heading = one_line(f"{hold['id']}  {status}  in {hold['conversation']}")
    return "\n".join([heading, *(indent(printable(call), "    ") for call in calls)])
