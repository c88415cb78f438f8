"""The report's route and command."""

import csv
import io
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import typer
from pytest import approx
from sqlalchemy import select, update
from typer.testing import CliRunner

from pinfold.cli import report
from pinfold.lab.scripted import MODEL, calling
from pinfold.store.tables import events, turns
from tests.support.bills import PRICES, total
from tests.support.old_log import restore
from tests.support.rig import user

FORMULAS = ['=HYPERLINK("x","y")', "+1;=2", "-3", "@SUM(A1)", "＝1+1"]


def command(rig, *arguments):
    app = typer.Typer()
    app.command()(report.command)
    return CliRunner().invoke(app, [*arguments, "--url", rig.origin], catch_exceptions=False)


def lines(rig, **query):
    return {line["key"]: line for line in rig.api("GET", "/report", **query)["data"]}


def move(rig, turn, moment):
    when = int(datetime.fromisoformat(moment).timestamp() * 10**6)
    rig.write(lambda c: c.execute(update(turns).where(turns.c.id == turn).values(created_at=when)))


def test_every_grouping_adds_up_to_the_same_total(serve, database):
    rig = serve(database=database, prices=PRICES)
    ada, nobody = rig.agent(user="ada"), rig.agent()
    ada.pin("No mail.", guard={"tool": "mail", "allow": False})
    ada.step("ok", calling("mail"), calling("shell"))
    ada.step()
    nobody.step(model="other")
    whole = total(rig)
    assert (whole["turns"], whole["blocked"], whole["unpriced"]) == (3, 1, 1)
    keys = {"user": ["ada", None], "conversation": [ada.id, nobody.id], "model": [MODEL, "other"]}
    for by, expected in keys.items():
        found = lines(rig, by=by)
        assert list(found) == expected and [line["cost"] for line in found.values()] == [approx(whole["cost"]), None]
        assert sum(line["tokens_sent"] for line in found.values()) == sum(call.tokens for call in rig.backend.received)

    rig.api("DELETE", "/users/ada")
    assert total(rig)["cost"] == whole["cost"]
    assert not {"ada", ada.id} & {*lines(rig, by="user"), *lines(rig, by="conversation")}
    rig.http.headers["authorization"] = f"Bearer {rig.key(tenant='acme')}"
    assert lines(rig) == {}
    assert (
        rig.http.get("/api/v1/report", headers={"authorization": f"Bearer {rig.key(role='client')}"}).status_code == 403
    )


@pytest.mark.spoils_log
def test_days_are_in_utc_and_a_period_includes_its_start_but_not_its_end(serve, database):
    rig = serve(database=database)
    for moment in ("2026-03-01T23:59:59Z", "2026-03-02T00:00:00Z", "2026-03-03T00:00:00Z"):
        move(rig, rig.chat([user(moment)]).turn, moment)
    assert list(lines(rig)) == ["2026-03-01", "2026-03-02", "2026-03-03"]
    assert list(lines(rig, since="2026-03-02", until="2026-03-03")) == ["2026-03-02"]
    assert len(rig.http.get("/api/v1/report?until=2026-03-02T01:00:00+01:00").json()["data"]) == 1  # an unescaped +
    assert len(rig.api("GET", "/conversations", since="2026-03-02")["data"]) == 2
    soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    assert rig.api("GET", "/events", until=soon)["data"] and not rig.api("GET", "/events", since=soon)["data"]


@pytest.mark.parametrize("path", ["/report", "/events", "/conversations"])
@pytest.mark.parametrize(("name", "value"), [("since", "03/01/2026"), ("until", "2026-02-30")])
def test_a_bad_date_is_named(rig, path, name, value):
    response = rig.http.get(f"/api/v1{path}", params={name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name) and value in error["message"]


def test_users_text_stays_text_in_a_spreadsheet_and_a_terminal(serve):
    rig = serve(prices=PRICES)
    for name in [*FORMULAS, 'a,"b"\nc\x1b[2J']:
        rig.chat([user("Hello.")], user=name)
    served = rig.http.get("/api/v1/report", params={"by": "user", "format": "csv"}).text
    printed = command(rig, "--by", "user", "--csv").stdout
    for text in (served, printed):
        rows = list(csv.DictReader(io.StringIO(text)))
        assert len(rows) == 6 and {f"'{name}" for name in FORMULAS} < {row["key"] for row in rows}
        assert all(float(row["cost"]) > 0 for row in rows)
    assert "\x1b" not in printed + command(rig, "--by", "user").stdout
    assert set(FORMULAS) < {line["key"] for line in json.loads(command(rig, "--by", "user", "--json").stdout)}


def test_the_table_shows_a_loss_as_a_rise_and_no_money_without_a_price(serve):
    rig = serve()
    agent = rig.agent()
    agent.pin("No mail.", guard={"tool": "mail", "allow": False})
    agent.step("ok", calling("mail"), calling("shell"))
    table, note = command(rig).stdout.split("\n\n")
    assert "cost" not in table and "[prices" in note
    assert command(serve(prices=PRICES)).stdout.split("\n")[1].split()[-1].startswith("+")


def test_a_log_of_the_first_release_is_priced_from_its_events(serve, database):
    restore(Path(__file__).parents[1] / "store/old_logs/0.1.0.sql", database)
    rig = serve(database=database, prices=PRICES)
    usages = rig.read(lambda c: c.execute(select(events.c.data)).scalars().all())
    prompt, cached, output = (
        sum(usage.get(f"{kind}_tokens", 0) for usage in usages) for kind in ("prompt", "cached", "completion")
    )
    line = total(rig)
    assert line["cost"] == approx((3.0 * (prompt - cached) + 0.3 * cached + 15.0 * output) / 10**6)
    assert line["cost_unedited"] > 0 and line["folds"] > 0 and line["overflowed"] > 0
