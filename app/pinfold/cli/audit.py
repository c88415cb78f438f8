"""`pinfold audit`"""

from typing import Any

import typer

from pinfold.cli.client import connect, segment
from pinfold.cli.options import FAILED_CHECK, AsJson, DatabaseUrl, Key, OwnConfig, Url
from pinfold.cli.reading import NOTHING_LOGGED, Conversations, one_line, print_json, turn_numbers

_CHECKS = {
    "presence": "every active pin was in every prompt",
    "attribution": "every difference has an event",
    "replay": "digests and the chain are intact",
}


def command(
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
