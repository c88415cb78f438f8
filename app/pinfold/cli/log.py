"""The commands for the log: `log`, `search`, `show`, `diff`, `audit`, `export` and `erase`."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date, datetime
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer

from pinfold.cli.client import ManagementClient, connect, segment
from pinfold.cli.options import FAILED_CHECK, AsJson, DatabaseUrl, Key, OwnConfig, Url, fail, note, printable
from pinfold.cli.project import named_by
from pinfold.cli.reading import (
    NOTHING_LOGGED,
    Conversations,
    Round,
    Target,
    TurnNumber,
    find_turn,
    heading,
    local_time,
    money,
    one_line,
    print_json,
    print_table,
    short_refs,
    size,
    turn_numbers,
)
from pinfold.compiler.retrieval.dates import DayRange, periods_asked, without_periods
from pinfold.core.json import Json, dump
from pinfold.wire.chat.message import parse_message
from pinfold.wire.registry import APIS

# ----------------------------------------------------------------------------------------------------------------------
# `pinfold log`

_CONVERSATIONS = 50


def log_command(
    conversation: Annotated[str | None, typer.Argument(help="List this conversation's turns.")] = None,
    events: Annotated[bool, typer.Option("--events", help="List events instead.")] = False,
    type: Annotated[str | None, typer.Option(help="Only events of this type, or of a family such as 'edit.*'.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's conversations.")] = None,
    project: Annotated[str | None, typer.Option(help="Only this project's: a folder, such as `.`, or a name.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The newest so many. Default: 50 conversations.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """List conversations, newest first. Given one, list its turns or its events, oldest first."""
    if (user or project) and (conversation or events or type):
        fail("--user and --project apply only to the list of conversations.")
    client, scope = (
        connect(url, key, database, config),
        f"/conversations/{segment(conversation)}" if conversation else "",
    )
    if events or type:
        entries = list(client.every(f"{scope}/events", type=type))[-(limit or 0) :]
    elif conversation:
        entries = list(client.every(f"{scope}/turns"))[-(limit or 0) :]
    else:
        listed = client.every("/conversations", user=user, project=named_by(project))
        entries = list(islice(listed, limit or _CONVERSATIONS))
    if as_json:
        print_json(entries)
    elif not entries:
        print("Nothing matches." if conversation or events or type or user or project else NOTHING_LOGGED)
    elif events or type:
        _print_events(entries, turn_numbers(client, conversation) if conversation else None)
    elif conversation:
        _print_turns(entries, turn_numbers(client, conversation), list(client.every(f"{scope}/events", type="edit.*")))
    else:
        since = min(entry["created_at"] for entry in entries)
        _print_conversations(entries, client.get("/report", by="conversation", since=since))


def _print_conversations(conversations: list[Any], report: Any) -> None:
    """Prints conversations with their cost. It shows no saving, as fewer tokens need not mean a smaller bill."""
    bills = {line["key"]: line for line in report["data"]}
    priced = ("cost", "cost_unedited") if report["total"]["cost"] is not None else ()

    def row(entry: Any) -> list[str]:
        sizes = [size(entry[name]) for name in ("turns", "tokens_received", "tokens_sent")]
        costs = [money(bills.get(entry["id"], {}).get(name)) for name in priced]
        user = "(erased)" if entry["erased"] else entry["user"] or ""
        return [entry["id"], *sizes, *costs, local_time(entry["updated_at"]), user]

    cost_headings = [">cost", ">unedited"] if priced else []
    header = ["conversation", ">turns", ">received", ">sent", *cost_headings, "last turn", "user"]
    print_table(header, map(row, conversations))


def _print_turns(turns: list[Any], numbers: dict[str, int], edits: list[Any]) -> None:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    for edit in edits:
        if "size_note" not in edit["data"]:
            kinds[edit["turn"]][edit["type"].removeprefix("edit.") + " (would be)" * ("observed" in edit["data"])] += 1

    def row(turn: Any) -> list[str]:
        number, parent = numbers[turn["id"]], numbers.get(turn["parent"], 0)
        notes = [turn["status"]] * (turn["status"] != "completed")
        notes += [f"continues turn {parent}" if parent else "a new opening"] * (parent != number - 1)
        notes += [kind + f" x{count}" * (count > 1) for kind, count in kinds[turn["id"]].items()]
        notes += [f"{turn['rounds']} rounds"] * (turn["rounds"] > 1)
        sizes = [size(turn[f"tokens_{name}"]) for name in ("received", "sent", "cached")]
        return [str(number), turn["id"], local_time(turn["created_at"]), *sizes, ", ".join(notes)]

    print_table([">turn", "id", "time", ">received", ">sent", ">cached", "notes"], map(row, turns))


def _print_events(events: list[Any], numbers: dict[str, int] | None) -> None:
    """Prints events, each with its turn if `numbers` has one conversation's turns, and else with its conversation."""

    def row(event: Any) -> list[str]:
        before, after = event["tokens_before"], event["tokens_after"]
        tokens = "" if before is None else f"{size(before)} -> {size(after)}"
        reason = event["reason"] + " (only observed)" * ("observed" in event["data"])
        reason += f" (at {event['data']['replica']})" if "replica" in event["data"] else ""
        place = str((event["conversation"] if numbers is None else numbers.get(event["turn"])) or "-")
        return [str(event["id"]), place, event["type"], event["actor"], short_refs(event["refs"]), tokens, reason]

    placed_by = "conversation" if numbers is None else ">turn"
    print_table([">event", placed_by, "type", "actor", "refs", ">tokens", "reason"], map(row, events))


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold search`


def search_command(
    words: Annotated[list[str], typer.Argument(help='Words or a question. It may name days, as in "last week".')],
    since: Annotated[str | None, typer.Option(help="From this date or time on, such as 2026-03-01.")] = None,
    until: Annotated[str | None, typer.Option(help="Before this date or time. UTC, unless it names a zone.")] = None,
    project: Annotated[str | None, typer.Option(help="Only this project's: a folder, such as `.`, or a name.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="The best so many messages.")] = 10,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Search every conversation, as in `pinfold search "What did we decide yesterday about rounding?"`.

    Exits with 1 if nothing matches.
    """
    client, question = connect(url, key, database, config), " ".join(words)
    days = None if since or until else _days_asked(question)
    query = (without_periods(question).strip() if days else "") or question
    search = partial(client.get, "/search", q=query, project=named_by(project), limit=limit)
    found = search(since=_midnight(days.first), until=_midnight(days.last + 1))["data"] if days else []
    if not found:
        found = search(since=since, until=until)["data"]
        if days and found:
            note("Nothing matches on the days that you named. These are from other days.")
    if as_json:
        print_json(found)
    else:
        print("\n\n".join(map(_described, found)) or "Nothing matches.")
    raise typer.Exit(0 if found else FAILED_CHECK)


def _days_asked(question: str) -> DayRange | None:
    today = date.today().toordinal()
    if re.search(r"\btoday\b", question, re.IGNORECASE):
        return DayRange(today, today)
    return next(iter(periods_asked(question, today)), None)


def _midnight(day: int) -> str:
    """The start of a day in the user's time zone."""
    return datetime.fromordinal(day).astimezone().isoformat()


def _described(found: dict[str, Any]) -> str:
    place = [local_time(found["created_at"]), found["project"], found["conversation"], found["turn"]]
    lines = ["  ".join(filter(None, place))]
    lines += [f"    {found['role']}: {line['text'].strip()}" for line in found["lines"]]
    if found["next"]:
        other = "assistant" if found["role"] == "user" else "user"
        lines.append(f"    then {other}: {' '.join(found['next'].split())}")
    return "\n".join(map(one_line, lines))


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold show`


def show_command(
    target: Target = None,
    number: TurnNumber = None,
    round: Round = None,
    received: Annotated[bool, typer.Option("--received", help="Show what the client sent instead.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write the exact bytes of the body.")] = False,
) -> None:
    """Show what the model saw at a turn, as in `pinfold show my-conversation 7`."""
    client = connect(url, key, database, config)
    turn = find_turn(client, target, number)
    if not (received or turn["rounds"]):
        fail("Nothing was sent to the model in this turn. --received shows the request.")
    part = "received" if received else "sent"
    response = client.send("GET", f"/turns/{turn['id']}/{part}", round=round, as_chat=not as_json)
    if as_json and not sys.stdout.isatty():
        sys.stdout.buffer.write(response.content)
    elif as_json:
        print(printable(response.text))
    else:
        print(one_line(heading(turn, round)))
        translated = received and not APIS[turn["wire"]].is_stored_form
        _print_body(client.get(f"/turns/{turn['id']}/export", reply=False) if translated else response.json())


def _print_body(body: Json) -> None:
    functions = [tool.get("function") or tool.get("custom") for tool in body.get("tools") or []]
    if names := [str(function.get("name")) for function in functions if isinstance(function, dict)]:
        print(one_line(f"tools: {', '.join(names)}"))
    for index, written in enumerate(body["messages"]):
        message = parse_message(dump(written), lambda _: 0)
        print(f"\n[{index}] {one_line(message.role)}" + f" (images: {message.images})" * bool(message.images))
        parts = [message.reasoning and f"(reasoning) {message.reasoning}", message.text]
        parts += [f"(call) {call.readable()}" for call in message.calls]
        # Indented, so that no text can pass for the heading of another message.
        print(indent(printable("\n".join(filter(None, parts)).replace("\r\n", "\n")), "    "))


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold diff`


def diff_command(
    target: Target = None,
    number: TurnNumber = None,
    round: Round = None,
    text: Annotated[bool, typer.Option("--text", help="Also print the text that the gateway wrote.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Show how a turn's prompt differs from what the client sent, and why. Exits with 1 if a change has no event."""
    client = connect(url, key, database, config)
    turn = find_turn(client, target, number)
    path = f"/turns/{turn['id']}/diff"
    diff = client.get(path, round=round)
    while diff.pop("has_more"):
        rest = client.get(path, round=round, after=diff["data"][-1]["id"])
        diff = {**rest, "data": diff["data"] + rest["data"]}
    if as_json:
        print_json(diff)
    else:
        print(one_line(heading(turn, round)), end="\n\n")
        _print_rows(diff, _causes(client, turn["conversation"]))
        for row in diff["data"] if text else []:
            if row["text"]:
                print(
                    f"\n{row['change']} {row['ref'] or ''}".rstrip(), indent(printable(row["text"]), "    "), sep="\n"
                )
    if any(row.get("change") != "kept" and not row["event"] for row in diff["data"] + diff["fields"]):
        raise typer.Exit(FAILED_CHECK)


def _causes(client: ManagementClient, conversation: str) -> dict[int | None, str]:
    numbers = turn_numbers(client, conversation)
    events = client.every(f"/conversations/{segment(conversation)}/events")
    causes = {e["id"]: f"turn {numbers.get(e['turn'])}, {e['actor']}: {e['reason']} (event {e['id']})" for e in events}
    return {None: "NO EVENT", **causes}


def _print_rows(diff: dict[str, Any], causes: dict[int | None, str]) -> None:
    """Prints a diff. Neighbouring messages with the same change share a line."""
    lines = []
    for (change, event, is_block), group in groupby(diff["data"], lambda r: (r["change"], r["event"], not r["role"])):
        rows = list(group)
        refs = short_refs(row["ref"] for row in rows if row["ref"])
        parts = [*dict.fromkeys(row["role"] for row in rows if not row["ref"]), refs] if not is_block else ["(block)"]
        sizes = [size(sum(row[f"characters_{side}"] for row in rows)) for side in ("received", "sent")]
        lines.append([", ".join(filter(None, parts)), change, *sizes, "" if change == "kept" else causes[event]])
    lines += [[f"`{field['name']}`", "field", "", "", causes[field["event"]]] for field in diff["fields"]]
    print_table(["what", "change", ">characters", ">sent", "why"], lines)


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold audit`

_CHECKS = {
    "presence": "every active pin was in every prompt",
    "attribution": "every difference has an event",
    "replay": "digests and the chain are intact",
}


def audit_command(
    conversations: Conversations = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
) -> None:
    """Recheck presence, attribution and replay from the stored bytes. Exits with 1 if any check fails."""
    client, reports = connect(url, key, database, config), []
    for name in conversations or [entry["id"] for entry in client.every("/conversations")]:
        reports.append({"conversation": name, **client.get(f"/conversations/{segment(name)}/audit")})
        if not as_json:
            _print(reports[-1], turn_numbers(client, name) if _failed(reports[-1]) or reports[-1]["absences"] else {})
    failed = sum(map(_failed, reports))
    if as_json:
        print_json(reports)
    elif len(reports) != 1:
        print(f"\n{failed} of {len(reports)} conversations failed." if reports else NOTHING_LOGGED)
    raise typer.Exit(FAILED_CHECK if failed else 0)


def _failed(report: dict[str, Any]) -> bool:
    return any(report[check]["ok"] is False for check in _CHECKS)


def _print(report: dict[str, Any], numbers: dict[str, int]) -> None:
    print(one_line(f"{report['conversation']}: {report['turns']} turn" + "s" * (report["turns"] != 1)))
    unknown = "its text is erased" if report["erased"] else "some prompts cannot be read"
    for check, meaning in _CHECKS.items():
        verdict = {True: f"ok       {meaning}", False: "FAILED", None: f"unknown  {unknown}"}[report[check]["ok"]]
        print(f"  {check:<12} {verdict}")
        for finding in report[check]["findings"]:
            where = f"turn {numbers.get(finding['turn'], finding['turn'])}" if finding["turn"] else "the log"
            where += f" and {finding['turns'] - 1} more" * (finding["turns"] > 1)
            print(one_line(f"    {where}: {finding['message']}"))
    if absences := report["absences"]:
        rules = len({absence["pin"] for absence in absences})
        first = min(absence["turns"][0] for absence in absences)
        reasons = ", ".join(sorted({absence["reason"].replace("_", " ") for absence in absences}))
        print(f"  Users' rules that later prompts lacked: {rules}, from turn {numbers.get(first, first)} ({reasons}).")


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold export`


def export_command(
    conversations: Conversations = None,
    branches: Annotated[
        bool, typer.Option("--branches", help="A line for every branch, not just the longest.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A file to write. Default: standard output.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    _: Annotated[bool, typer.Option("--json", help="Changes nothing: the output is always JSON Lines.")] = False,
) -> None:
    """Write conversations as their clients had them, one to a line, for `pinfold eval`."""
    client = connect(url, key, database, config)
    names = conversations or [entry["id"] for entry in client.every("/conversations") if not entry["erased"]][::-1]
    # Everything that can be refused is settled first, so that a failure leaves an earlier file as it was.
    turns = [turn for name in names for turn in _last_turns(client, name, branches)]
    if not turns:
        fail("There is no completed turn to export.")
    lines = (json.dumps(client.get(f"/turns/{turn}/export")) + "\n" for turn in turns)
    if not out:
        sys.stdout.writelines(lines)
        return
    try:
        out.touch(mode=0o600)
        with out.open("w", encoding="utf-8") as file:
            file.writelines(lines)
    except OSError as error:
        fail(f"{out} cannot be written: {error.strerror}.")
    print(one_line(f"Wrote {len(turns)} line{'s' * (len(turns) > 1)} to {out}."), file=sys.stderr)


def _last_turns(client: ManagementClient, name: str, every_branch: bool) -> Iterator[str]:
    """The last turn of each branch to export. Its request holds the branch's whole history."""
    path = f"/conversations/{segment(name)}"
    if client.get(path)["erased"]:
        fail(f"The text of {name} has been erased.")
    turns: list[Any] = [turn for turn in client.every(f"{path}/turns") if turn["status"] == "completed"]
    sizes = {turn["id"]: turn["messages"] for turn in turns}
    # A shorter successor has been trimmed by its client, and so does not stand for its parent.
    continued = {turn["parent"] for turn in turns if turn["messages"] > sizes.get(turn["parent"], 0)}
    tips = [turn["id"] for turn in turns if turn["id"] not in continued]
    yield from tips if every_branch else sorted(tips, key=sizes.__getitem__)[-1:]


# ----------------------------------------------------------------------------------------------------------------------
# `pinfold erase`


def erase_command(
    conversation: Annotated[str | None, typer.Argument(help="A conversation's id.")] = None,
    user: Annotated[str | None, typer.Option(help="Erase this user's conversations, memories and pins.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
) -> None:
    """Erase the text of a conversation or a user, for good. The events remain."""
    if bool(conversation) == bool(user):
        fail("Name a conversation, or give --user.")
    kind, name = ("user", user) if user else ("conversation", conversation or "")
    if not yes:
        typer.confirm(printable(f"Erase {kind} {name}? This cannot be undone."), abort=True)
    result = connect(url, key, database, config).send("DELETE", f"/{kind}s/{segment(name)}").json()
    print(f"Erased the user's pins, memories and conversations ({result['conversations']})." if user else "Erased.")
