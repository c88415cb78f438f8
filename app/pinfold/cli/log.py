"""`pinfold log`"""

from collections import Counter, defaultdict
from itertools import islice
from typing import Annotated, Any

import typer

from pinfold.cli.client import connect, segment
from pinfold.cli.options import AsJson, DatabaseUrl, Key, OwnConfig, Url, fail
from pinfold.cli.project import named_by
from pinfold.cli.reading import (
    NOTHING_LOGGED,
    local_time,
    money,
    print_json,
    print_table,
    short_refs,
    size,
    turn_numbers,
)

_CONVERSATIONS = 50


def command(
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
    """Fewer tokens need not mean a smaller bill, so it shows money where there are prices, and never a saving."""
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
    """Within a conversation, whose turns have `numbers`, an event is placed by its turn. Else by its conversation."""

    def row(event: Any) -> list[str]:
        before, after = event["tokens_before"], event["tokens_after"]
        tokens = "" if before is None else f"{size(before)} -> {size(after)}"
        reason = event["reason"] + " (only observed)" * ("observed" in event["data"])
        place = str((event["conversation"] if numbers is None else numbers.get(event["turn"])) or "-")
        return [str(event["id"]), place, event["type"], event["actor"], short_refs(event["refs"]), tokens, reason]

    placed_by = "conversation" if numbers is None else ">turn"
    print_table([">event", placed_by, "type", "actor", "refs", ">tokens", "reason"], map(row, events))
