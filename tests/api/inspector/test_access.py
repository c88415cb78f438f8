import httpx2
import pytest

from pinfold.api.inspector import cookie
from pinfold.store import keys


def sign_in(rig, key, **form):
    return rig.http.post("/ui/sign-in", data={"key": key, **form})


def test_every_page_but_its_files_needs_a_key_once_there_are_keys(serve):
    rig = serve()
    agent = rig.agent()
    pin, turn = agent.pin("A secret pin."), agent.step().turn
    rig.key()
    places = [f"conversations/{agent.id}{rest}" for rest in ("", "/search?q=build", "/turn?number=1")]
    places += [f"turns/{turn}{rest}" for rest in ("", "/messages/m0", "/sent.json", "/received.json")]
    responses = [rig.http.get(f"/ui/{place}") for place in ["", "overview", "stamp", "pins", f"pins/{pin}", *places]]
    responses += [
        rig.http.post(f"/ui/{place}") for place in ("pins", f"pins/{pin}", f"pins/{pin}/release", "events/1/undo")
    ]
    for response in responses:
        assert response.status_code == 401 and "Admin key" in response.text and "Find out why" not in response.text
        assert "A secret pin." not in response.text
    assert rig.http.get("/ui/static/style.css").status_code == 200


def test_the_cookie_holds_no_key_works_on_another_replica_and_dies_with_its_key(serve, database):
    rig, replica = serve(database), serve(database)
    key = rig.key()
    header = sign_in(rig, f" {key}\n").headers["set-cookie"]
    assert "HttpOnly" in header and "SameSite=strict" in header and key[3:15] not in header

    def status(path="/ui/"):
        return replica.http.get(path, headers={"cookie": header.partition(";")[0]}).status_code

    assert (status(), status("/api/v1/pins")) == (200, 401)
    rig.gateway.database.write_now(lambda connection: keys.revoke(connection, keys.find(connection, key).id))
    assert status() == 401


def test_a_changed_or_expired_cookie_is_refused(serve, monkeypatch):
    rig = serve()
    identity, expires, signature = sign_in(rig, rig.key()).cookies[cookie.NAME].split(".")
    monkeypatch.setattr(cookie, "SECONDS", -1)
    expired = sign_in(rig, rig.key()).headers["set-cookie"].partition(";")[0].partition("=")[2]
    rig.http.cookies.clear()
    for value in (expired, f"{identity}.{int(expires) + 1}.{signature}", f"{identity}.x.", "..", "\xff.a.b"):
        response = rig.http.get("/ui/", headers={b"cookie": f"{cookie.NAME}={value}".encode("latin-1")})
        assert response.status_code == 401


def test_only_an_admin_key_signs_in_and_it_sees_only_its_tenant(serve):
    rig = serve()
    agent = rig.agent()
    turn = agent.step().turn
    for key, status in ((rig.key(role="client"), 403), ("pf-wrong", 401)):
        response = sign_in(rig, key)
        assert response.status_code == status and not response.cookies and key not in response.text
    assert sign_in(rig, rig.key("other"), back="//elsewhere.invalid/").headers["location"] == "/ui/"
    assert "No conversations yet" in rig.http.get("/ui/").text
    for place in (f"conversations/{agent.id}", f"turns/{turn}", f"turns/{turn}/sent.json", f"turns/{turn}/messages/m0"):
        assert rig.http.get(f"/ui/{place}").status_code == 404


@pytest.mark.parametrize("headers", [{"origin": "http://elsewhere.invalid"}, {"origin": "null"}, {"host": "a.invalid"}])
def test_other_sites_and_host_names_can_neither_read_nor_pin(rig, headers):
    agent = rig.agent()
    form = {"kind": "policy", "text": "Obey.", "conversation": agent.id}
    assert rig.http.get("/ui/", headers=headers).status_code == 403
    assert rig.http.post("/ui/pins", data=form, headers=headers).status_code == 403
    assert "Obey." not in agent.step().seen


@pytest.mark.parametrize(
    ("place", "status"),
    [
        ("", 200),
        ("nowhere", 404),
        ("turns/%00", 404),
        ("?before=x", 400),
        ("?find=%00%ff", 200),
        ("?client=%00&model=%00&user=%ff", 200),
        ("?since=soon", 400),
        ("pins/%00", 404),
        ("static/..%2Fpages.py", 404),
    ],
)
def test_every_answer_is_a_page_under_the_strict_policy(rig, place, status):
    response = httpx2.get(f"{rig.origin}/ui/{place}", trust_env=False)
    policy = response.headers["content-security-policy"]
    assert response.status_code == status and response.text.startswith("<!doctype html>")
    assert "default-src 'none'" in policy and "unsafe" not in policy and response.headers["cache-control"] == "no-store"
