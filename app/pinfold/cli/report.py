"""`pinfold report`"""

import sys
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from pinfold.cli.client import connect
from pinfold.cli.options import AsJson, DatabaseUrl, Key, OwnConfig, Url, fail, printable
from pinfold.cli.reading import NOTHING_LOGGED, local_time, money, print_json, print_table, size
from pinfold.core.spreadsheet import as_csv

By = Literal["day", "hour", "model", "user", "project", "conversation"]

_FINDINGS = 20
_QUOTED_CHARACTERS = 80
_NOTE_WIDTH = 100


def command(
    by: Annotated[By, typer.Option(help="What each row stands for. Days and hours are in UTC.")] = "day",
    since: Annotated[str | None, typer.Option(help="From this date or time on, such as 2026-03-01.")] = None,
    until: Annotated[str | None, typer.Option(help="Before this date or time. UTC, unless it names a zone.")] = None,
    url: Url = None,
    key: Key = None,
    database: DatabaseUrl = None,
    config: OwnConfig = None,
    as_json: AsJson = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show what turns cost, beside an estimate for the clients' unedited histories."""
    if as_json and csv:
        fail("Give --json or --csv, not both.")
    client = connect(url, key, database, config)
    report = client.get("/report", by=by, since=since, until=until)
    lines, total = report["data"], report["total"]
    if as_json:
        print_json(lines)
    elif csv:
        shown = [{**line, "key": line["key"] and printable(line["key"])} for line in lines]
        sys.stdout.write(as_csv(list(total), shown).replace("\r\n", "\n"))
    elif not lines:
        print("There is no turn in that time." if since or until else NOTHING_LOGGED)
    else:
        _print_lines(by, lines, total)
        for note in _notes(total):
            print("\n" + textwrap.fill(note, _NOTE_WIDTH))
        if total["rules_dropped"] or total["would_block"]:
            _print_findings(client.get("/report/observed", since=since, until=until, limit=_FINDINGS), total)


def _change(amount: float | None, against: float | None) -> str:
    """How far one amount is above or below another, as a signed percentage."""
    if amount is None or not against:
        return "-"
    return f"{amount / against - 1:+.1%}" if amount != against else "0%"


def _print_lines(by: str, lines: list[Any], total: Any) -> None:
    priced = total["cost"] is not None

    def row(line: Any) -> list[str]:
        counts = [size(line[name]) for name in ("turns", "failed", "blocked", "folds")]
        hits = (
            f"{line['tokens_cached'] / line['tokens_sent']:.0%}"
            if line["tokens_sent"] and line["cache_reported"]
            else "-"
        )
        cells = [*counts, size(line["tokens_received"]), size(line["tokens_sent"]), hits, size(line["tokens_output"])]
        if priced:
            cells += money(line["cost"]), money(line["cost_unedited"]), _change(line["cost"], line["cost_unedited"])
        return ["(none)" if line["key"] is None else line["key"], *cells]

    header = [by, ">turns", ">failed", ">blocked", ">folds", ">received", ">sent", ">cached", ">output"]
    rows = [*lines, {**total, "key": "total"}] if len(lines) > 1 else lines
    print_table([*header, ">cost", ">unedited", ">change"] if priced else header, map(row, rows))


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count:,} turns"


def _notes(total: Any) -> Iterator[str]:
    if total["cost"] is not None:
        yield "`unedited` is an estimate for the clients' own histories, with their own cache."
    if total["overflowed"]:
        yield f"In {_turns(total['overflowed'])} the client's own history would not have fitted the window."
    if total["unpriced"]:
        yield (
            f"No price is known for the calls of {_turns(total['unpriced'])}. `pinfold report --by model` names the "
            'models; give each a [prices."MODEL"] table in pinfold.toml.'
        )
    if total["estimated"]:
        yield f"In {_turns(total['estimated'])} the backend reported no usage for a call, so its tokens are estimated."
    if total["observed"]:
        yield _trial(total)


def _trial(total: Any) -> str:
    sent, cost, costs = total["tokens_observed"], total["cost_observed"], ""
    if cost is not None:
        planned = total["cost_planned"] - total["cost"] + cost
        costs = f", at a cost of {money(planned)} instead of {money(cost)} ({_change(planned, cost)})"
    return (
        f"{_turns(total['observed'])} ran under `observe`. With their edits applied, there would have been "
        f"{size(total['tokens_planned'] - total['tokens_sent'] + sent)} tokens sent instead of {size(sent)}{costs}. "
        f"Folds: {total['would_fold']:,}. Rules that clients dropped: {total['rules_dropped']:,}. "
        f"Calls that a guard would have blocked: {total['would_block']:,}."
    )


def _print_findings(found: Any, total: Any) -> None:
    def short(text: str | None) -> str:
        if text is None:
            return "(erased)"
        return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."

    def place(entry: Any) -> list[str]:
        return [local_time(entry["created_at"]), entry["conversation"]]

    def heading(name: str, title: str) -> None:
        newest = f" (the newest {len(found[name])} of {total[name]:,})" if total[name] > len(found[name]) else ""
        print(f"\n{title}{newest}:")

    if dropped := found["rules_dropped"]:
        heading("rules_dropped", "Rules that clients dropped from their histories")
        print_table(["time", "conversation", "rule"], ([*place(entry), short(entry["rule"])] for entry in dropped))
    if blocked := found["would_block"]:
        heading("would_block", "Calls that a guard would have blocked")
        rows = ([*place(entry), *(short(entry[name]) for name in ("tool", "arguments", "rule"))] for entry in blocked)
        print_table(["time", "conversation", "tool", "arguments", "rule"], rows)
