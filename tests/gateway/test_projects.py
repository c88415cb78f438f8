"""Pins that belong to a project or to a config file."""

from pathlib import Path

import pytest
from sqlalchemy import update

from pinfold.gateway.settings import ConfiguredPin, PinFile, Settings
from pinfold.lab.scripted import calling
from pinfold.store import pins as registry
from pinfold.store.tables import pins
from tests.support.audit import assert_clean
from tests.support.auditing import findings_since
from tests.support.rig import result_of, user


@pytest.fixture
def serve(serve, monkeypatch):
    """Also takes the `files` that the gateway has read."""

    def start(*args, files=(), **settings):
        monkeypatch.setattr("tests.support.rig.Settings", lambda **given: Settings(**given).with_pin_files(files))
        return serve(*args, **settings)

    return start


def file(path, *texts, project=None, **fields):
    own = {"project": project, "placement": "project"} if project else {}
    return PinFile(Path(path), [ConfiguredPin(kind="policy", text=text, **own, **fields) for text in texts], project)


def seen(rig, **headers):
    return rig.chat([user("Hello")], headers={f"x-pinfold-{name}": value for name, value in headers.items()}).seen


def test_a_projects_pins_reach_no_other_and_its_conversation_cannot_shed_them(serve, database):
    rig = serve(database)
    rig.api("POST", "/pins", {"kind": "policy", "text": "Sign commits."})
    for name, text in (("shop", "Use tabs."), ("blog", "Use spaces.")):
        rig.api("POST", "/pins", {"kind": "policy", "text": text, "project": name, "name": "indent"})
    rig.api("POST", "/pins", {"kind": "policy", "text": "Ada deploys.", "project": "shop", "user": "ada"})

    def rules(**headers):
        prompt = seen(rig, **headers)
        return [word for word in ("Sign", "tabs", "spaces", "deploys") if word in prompt]

    assert rules() == rules(user="ada") == ["Sign"]
    assert rules(project="blog", user="ada") == ["Sign", "spaces"]
    assert rules(project="shop", user="ada") == ["Sign", "tabs", "deploys"]
    assert rules(project="shop", conversation="c1") == rules(conversation="c1") == ["Sign", "tabs"]
    assert [pin["text"] for pin in rig.api("GET", "/pins", project="blog")["data"]] == ["Sign commits.", "Use spaces."]
    assert "Use tabs." in [pin["text"] for pin in rig.api("GET", "/pins", conversation="c1")["data"]]
    report = {row["key"]: row["turns"] for row in rig.api("GET", "/report", by="project")["data"]}
    assert report == {None: 2, "blog": 1, "shop": 3}


def test_a_like_history_in_another_project_is_another_conversation(serve):
    rig = serve()
    agent = rig.agent(named=False, project="shop")
    agent.step()
    first = agent.id
    agent.step()
    assert agent.id == first
    agent.headers["x-pinfold-project"] = "blog"
    agent.step()
    assert agent.id != first


def test_a_gateway_neither_sends_nor_releases_the_pins_of_a_file_that_it_does_not_read(serve, database):
    shop = serve(database, files=[file("/shop.toml", "Refunds need a manager.", name="rule")])
    staff = serve(database, files=[file("/staff.toml", "The code is HERON.", name="rule")])
    empty, bare = serve(database, files=[file("/empty.toml")]), serve(database)
    assert [("manager" in prompt, "HERON" in prompt) for prompt in map(seen, (shop, staff, empty, bare))] == [
        (True, False),
        (False, True),
        (False, False),
        (False, False),
    ]
    pin = bare.api("GET", "/pins")["data"][0]
    assert pin["config_file"] == "/shop.toml" and bare.http.delete(f"/api/v1/pins/{pin['id']}").status_code == 409
    serve(database, files=[file("/shop.toml")])
    assert "manager" not in seen(shop) and "HERON" in seen(staff)


@pytest.mark.parametrize("upstream_api", ["chat", "messages", "responses"])
def test_a_project_files_pins_stay_in_the_user_role_through_folds(serve, upstream_api):
    guard = {"tool": "deploy", "allow": False}
    rig = serve(
        files=[file("/shop/pinfold.toml", "Never deploy.", project="shop", guard=guard)], upstream_api=upstream_api
    )
    agent = rig.agent(project="shop")
    for exchange in agent.work(16):
        assert [m.role for m in exchange.calls[-1].messages if "Never deploy." in m.text] == ["user"]
    assert agent.events("edit.folded")
    assert agent.step("ok", calling("deploy"), calling("shell")).message["tool_calls"][0]["function"]["name"] == "shell"


def test_a_pin_from_before_files_had_owners_holds_until_its_file_takes_it_over(serve, database):
    first = serve(database)

    def as_released(connection):
        for name in ("kept", "dropped"):
            digest = registry.ids.digest(first.gateway.database.secret, "default", name, size=10)
            spec = ConfiguredPin(kind="policy", text=f"Rule {name}.", name=name)
            registry.Registry(connection, first.gateway.database, "default").create(
                spec, f"pin_{registry.ids.spell(digest)}"
            )
        connection.execute(update(pins).values(configured=True))

    first.write(as_released)
    kept, dropped = (pin["id"] for pin in first.api("GET", "/pins")["data"])
    serve(database, files=[file("/clone/pinfold.toml", "Mine now.", name="kept", project="clone")])
    assert "Rule kept." in seen(first)

    own = serve(database, files=[file("/own.toml", "Rule kept.", name="kept")])
    assert own.api("GET", f"/pins/{kept}")["version"] == 1
    assert "Rule kept." in seen(own) and "Rule kept." not in seen(first) and "Rule dropped." in seen(own)
    (note,) = result_of(own.gateway.apply_configured_pins())
    assert f"pinfold pin release {dropped}" in note
    own.api("DELETE", f"/pins/{dropped}")
    assert "Rule dropped." not in seen(own)


@pytest.mark.spoils_log
def test_the_audit_finds_a_projects_pin_that_a_faulty_gateway_left_out(serve, monkeypatch):
    monkeypatch.setattr("pinfold.audit.presence.GRACE", 0)
    rig = serve(files=[file("/shop/pinfold.toml", "Use tabs.", project="shop")])
    began = registry.ids.now()
    seen(rig, project="shop"), seen(rig, project="blog"), seen(serve(), project="shop")
    assert_clean(rig)
    honest = registry.in_force
    monkeypatch.setattr(registry, "in_force", lambda *args: honest(*args)._replace(registry=()))
    seen(rig, project="shop")
    assert {finding.code for finding in findings_since(began)} == {"pin_absent"}
