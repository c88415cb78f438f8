"""`pinfold search`"""

import re
from datetime import date, datetime
from functools import partial
from typing import Annotated, Any

import typer

from pinfold.cli.client import connect
from pinfold.cli.options import FAILED_CHECK, AsJson, DatabaseUrl, Key, OwnConfig, Url, note
from pinfold.cli.project import named_by
from pinfold.cli.reading import local_time, one_line, print_json
from pinfold.compiler.retrieval.query.periods import Period, periods_asked, without_periods


def command(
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


def _days_asked(question: str) -> Period | None:
    today = date.today().toordinal()
    if re.search(r"\btoday\b", question, re.IGNORECASE):
        return Period(today, today)
    return next(iter(periods_asked(question, today)), None)


def _midnight(day: int) -> str:
    """In the user's own zone."""
    return datetime.fromordinal(day).astimezone().isoformat()


def _described(found: dict[str, Any]) -> str:
    place = [local_time(found["created_at"]), found["project"], found["conversation"], found["turn"]]
    lines = ["  ".join(filter(None, place))]
    lines += [f"    {found['role']}: {line['text'].strip()}" for line in found["lines"]]
    if found["next"]:
        other = "assistant" if found["role"] == "user" else "user"
        lines.append(f"    then {other}: {' '.join(found['next'].split())}")
    return "\n".join(map(one_line, lines))
