"""`pinfold diff`"""

from itertools import groupby
from textwrap import indent
from typing import Annotated, Any

import typer

from pinfold.cli.client import Client, connect, segment
from pinfold.cli.options import FAILED_CHECK, AsJson, DatabaseUrl, Key, OwnConfig, Url, printable
from pinfold.cli.reading import (
    Round,
    Target,
    TurnNumber,
    find_turn,
    heading,
    one_line,
    print_json,
    print_table,
    short_refs,
    size,
    turn_numbers,
)


def command(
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


def _causes(client: Client, conversation: str) -> dict[int | None, str]:
    numbers = turn_numbers(client, conversation)
    events = client.every(f"/conversations/{segment(conversation)}/events")
    causes = {e["id"]: f"turn {numbers.get(e['turn'])}, {e['actor']}: {e['reason']} (event {e['id']})" for e in events}
    return {None: "NO EVENT", **causes}


def _print_rows(diff: dict[str, Any], causes: dict[int | None, str]) -> None:
    """Neighbours that met the same fate share a line."""
    lines = []
    for (change, event, is_block), group in groupby(diff["data"], lambda r: (r["change"], r["event"], not r["role"])):
        rows = list(group)
        refs = short_refs(row["ref"] for row in rows if row["ref"])
        parts = [*dict.fromkeys(row["role"] for row in rows if not row["ref"]), refs] if not is_block else ["(block)"]
        sizes = [size(sum(row[f"characters_{side}"] for row in rows)) for side in ("received", "sent")]
        lines.append([", ".join(filter(None, parts)), change, *sizes, "" if change == "kept" else causes[event]])
    lines += [[f"`{field['name']}`", "field", "", "", causes[field["event"]]] for field in diff["fields"]]
    print_table(["what", "change", ">characters", ">sent", "why"], lines)
