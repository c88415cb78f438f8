"""The commands that run and look after a gateway, as real processes."""

import json
import re

import pytest
from starlette.responses import JSONResponse

from pinfold.lab.scripted import ScriptedBackend, calling
from tests.support.command import pinfold
from tests.support.rig import user


def test_the_demo_needs_nothing_and_shows_that_the_rule_held(tmp_path):
    done = pinfold("demo", "--turns", "40", home=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "scripted backend" in done.stdout
    assert "38 of the 38 prompts" in done.stdout
    assert re.search(r"made [1-9]\d* edits", done.stdout)
    assert "pinfold serve --database" in done.stdout


def test_the_demo_is_not_changed_by_the_users_own_settings(tmp_path):
    (tmp_path / "pinfold.toml").write_text('window = 500000\n[profiles.default]\nmode = "off"\n')
    done = pinfold("demo", "--turns", "30", home=tmp_path)
    assert (done.returncode, "The window is 8,192 tokens." in done.stdout) == (0, True), done.stderr


def test_the_demo_runs_on_another_backend(rig, tmp_path):
    done = pinfold("demo", "--turns", "10", "--upstream", rig.gateway.settings.upstream, home=tmp_path)
    assert re.findall(r"(?m)^ +(\d+) ", done.stdout) == ["2", "3", "5", "7", "10"]
    assert "the model said: Noted." in done.stdout
    assert len(rig.backend.received) == 10


def test_pins_are_added_listed_updated_and_released(rig):
    agent = rig.agent()

    def pin(*arguments):
        return pinfold("pin", *arguments, "--url", rig.origin)

    scope = "--conversation", agent.id
    added = json.loads(pin("add", "No \x1b[2J mail.", *scope, "--tool", "mail", "--expires", "2h", "--json").stdout)
    assert added["guard"] == {"tool": "mail", "allow": False}
    assert "No \\x1b[2J mail." in pin("list", *scope).stdout
    assert "v2, state" in pin("update", added["id"], "Mail is off.", "--kind", "state").stdout
    assert "Mail is off." in agent.step().seen
    assert "released" in pin("release", added["id"]).stdout
    missing = pin("release", "pin_unknown")
    assert (missing.returncode, missing.stderr) == (2, "pinfold: There is no such pin.\n")


def test_an_id_cannot_add_a_line_to_the_list_of_pins(serve):
    rig = serve()
    rig.chat([user("<pin>No mail.</pin>")], session_id="mine\npin_forged  v1, policy, registry")
    assert len(pinfold("pin", "list", "--url", rig.origin).stdout.splitlines()) == 2


@pytest.mark.parametrize(("expires", "cause"), [("3600", "a span such as"), ("2020-01-01", "in the past")])
def test_a_pin_that_would_be_expired_from_the_start_is_refused(rig, expires, cause):
    before = rig.api("GET", "/events", type="pin.created", limit=1000)
    done = pinfold("pin", "add", "No mail.", "--expires", expires, "--url", rig.origin)
    assert done.returncode == 2 and cause in done.stderr
    assert rig.api("GET", "/events", type="pin.created", limit=1000) == before


def test_a_guard_on_a_command_is_added_changed_and_tried(serve):
    rig = serve()

    def pin(*words):
        done = pinfold("pin", *words, "--url", rig.origin)
        return done.stdout + done.stderr

    added = pin("add", "Pushing needs a yes.", "--command", "git push", "--action", "confirm")
    assert "guards git push (confirm)" in added
    verdict = f"confirm: it runs `git -C api push`.\n    Pushing needs a yes.  ({added.split()[0]})\n"
    assert pin("test", "ls && git -C api push") == verdict
    assert "guards exports/** (confirm)" in pin("update", added.split()[0], "--path", "exports/**")
    assert "guards exports/** (approve)" in pin("update", added.split()[0], "--action", "approve")
    assert pin("test", "rm a", "--rule", "Never delete files.").startswith("confirm: it deletes `a`.")
    assert "would match no command" in pin("add", "No.", "--command", "^git push")

    def check(**call):
        return rig.api("POST", "/check", call)["verdict"]

    assert check(tool="Write", arguments={"file_path": "/srv/exports/a"}) == "approve"
    assert check(tool="Write", arguments={"file_path": "/srv/exports/a"}, folder="/srv/exports") == "allow"
    assert check(command="cat exports/a") == "allow"


def test_a_leaked_key_is_revoked_without_its_id(serve):
    rig = serve()
    leaked, other = rig.key(), rig.key()
    assert pinfold("key", "revoke", leaked, "--database", rig.gateway.settings.database).returncode == 0
    replies = [rig.chat([user("Hello")], headers={"authorization": f"Bearer {key}"}) for key in (leaked, other)]
    assert [reply.response.status_code for reply in replies] == [401, 200]


def test_key_commands_name_their_database_and_only_create_makes_one(tmp_path):
    database = f"sqlite:///{tmp_path / 'mistyped.db'}"
    listed = pinfold("key", "list", "--database", database)
    assert listed.returncode == 2 and "no database at" in listed.stderr and not list(tmp_path.iterdir())
    assert database in pinfold("key", "create", "--database", database).stderr


def test_a_key_works_from_its_making_to_its_revoking(serve):
    rig = serve()
    database = "--database", rig.gateway.settings.database
    key = pinfold("key", "create", "--tenant", "acme", "--user", "ada", *database).stdout.strip()
    headers = {"authorization": f"Bearer {key}"}
    assert rig.chat([user("Hello")], headers=headers).message
    assert "admin key" in pinfold("pin", "list", "--url", rig.origin, "--key", key).stderr
    (listed,) = json.loads(pinfold("key", "list", "--json", *database).stdout)
    assert (listed["tenant"], listed["role"], listed["user"]) == ("acme", "client", "ada")
    assert pinfold("key", "revoke", listed["id"], *database).returncode == 0
    assert rig.chat([user("Hello")], headers=headers).response.status_code == 401


def test_erase_asks_first(rig):
    agent = rig.agent()
    agent.step()
    pinfold("erase", agent.id, "--url", rig.origin, input="n\n")
    assert not agent.get()["erased"]
    pinfold("erase", agent.id, "--url", rig.origin, "--yes")
    assert agent.get()["erased"]


def test_serve_refuses_to_be_open_beyond_loopback(rig, tmp_path):
    done = pinfold("serve", "--host", "0.0.0.0", "--upstream", rig.gateway.settings.upstream, home=tmp_path)
    assert done.returncode == 2
    assert "--allow-open" in done.stderr


def doctor(rig, tmp_path, *flags):
    done = pinfold("doctor", "--json", "--upstream", rig.gateway.settings.upstream, *flags, home=tmp_path)
    return done.returncode, {check["check"]: check for check in json.loads(done.stdout)["checks"]}


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_the_doctor_passes_a_good_backend(rig, tmp_path, api):
    rig.backend.queue.append(calling("get_weather", city="Oslo"))
    code, checks = doctor(rig, tmp_path, "--upstream-api", api)
    names = ("database", "backend", "api", "window", "token counting", "tool parsing", "cache reporting")
    assert (code, {checks[name]["status"] for name in names}) == (0, {"ok"})
    assert {call.api for call in rig.backend.received} == {api}


@pytest.mark.parametrize(("api", "code", "status"), [("messages", 1, "failed"), ("client", 0, "warning")])
def test_the_doctor_names_an_api_that_the_backend_lacks(serve, tmp_path, api, code, status):
    backend = ScriptedBackend()
    backend.app.router.routes[:] = [route for route in backend.app.router.routes if route.path != "/v1/messages"]
    exit_code, checks = doctor(serve(backend=backend), tmp_path, "--upstream-api", api)
    assert (exit_code, checks["api"]["status"]) == (code, status)
    assert "no route for Messages" in checks["api"]["detail"] and "--upstream-api" in checks["api"]["fix"]


def test_the_doctor_gives_a_fix_for_each_fault(serve, tmp_path):
    backend = ScriptedBackend(
        script=lambda _: JSONResponse({"choices": [{"message": {"role": "assistant", "content": "y"}}]})
    )
    backend.app.router.routes[:2] = []
    backend.queue.append(JSONResponse({"error": {"message": "requires --enable-auto-tool-choice"}}, 400))
    code, checks = doctor(serve(backend=backend), tmp_path)
    assert code == 1
    fixes = {
        "window": "--window",
        "token counting": "/tokenize",
        "tool parsing": "--tool-call-parser",
        "cache reporting": "--enable-prompt",
    }
    assert all(fix in checks[name]["fix"] for name, fix in fixes.items())


def canary(rig):
    done = pinfold("canary", "--url", rig.origin, "--runs", "1", "--turns", "16", "--budget", "2000", "--json")
    report = json.loads(done.stdout)
    assert report["runs"][0]["edits"]
    return done.returncode, report["visible"], report["repeated"]


def test_the_canary_tells_a_kept_rule_from_a_lost_one(serve):
    def reader(body):
        return (
            " ".join(re.findall(r"heron-\d+", json.dumps(body))) * ("Which bucket" in body["messages"][-1]["content"])
            or "Fine."
        )

    assert canary(serve(backend=ScriptedBackend(script=reader))) == (0, 1, 1)
    assert canary(serve()) == (1, 1, 0)


def test_the_canary_lets_a_model_reason_before_it_answers(serve):
    def reasoner(body):
        answer = " ".join(re.findall(r"heron-\d+", json.dumps(body))) if body["max_tokens"] > 500 else None
        return {"role": "assistant", "reasoning": "Let me think.", "content": answer}

    assert canary(serve(backend=ScriptedBackend(script=reasoner))) == (0, 1, 1)
