import pytest

from pinfold.api.auth import sign_in_link
from pinfold.api.inspector.sign_in import COOKIE
from pinfold.store import keys
from tests.support.rig import ADMIN_KEY, result_of


def sign_in(rig, key, **form):
    return rig.http.post("/ui/sign-in", data={"key": key, **form})


def test_every_page_but_its_files_needs_a_key(serve):
    rig = serve()
    agent = rig.agent()
    pin, turn = agent.pin("A secret pin."), agent.step().turn
    rig.http.auth = None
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
        return replica.http.get(path, headers={"cookie": header.partition(";")[0]}, auth=None).status_code

    assert (status(), status("/api/v1/pins")) == (200, 401)
    rig.write(lambda connection: keys.revoke(connection, keys.find(connection, key).id))
    assert status() == 401


def status_with(rig, cookie):
    return rig.http.get("/ui/", headers={b"cookie": f"{COOKIE}={cookie}".encode("latin-1")}, auth=None).status_code


def test_signing_out_ends_that_sign_in_on_every_replica(serve, database):
    rig, replica = serve(database), serve(database)
    other, own = (sign_in(each, ADMIN_KEY).cookies[COOKIE] for each in (replica, rig))
    assert status_with(replica, own) == 200
    rig.http.post("/ui/sign-out")
    assert [status_with(rig, own), status_with(replica, own), status_with(rig, other)] == [401, 401, 200]
    assert status_with(serve(database, admin_key="a-new-key-for-the-admin"), other) == 401


def test_a_link_signs_in_once_and_leads_to_its_page(serve, database):
    rig = serve(database)
    agent = rig.agent()
    agent.step()
    rig.http.auth = None
    link = result_of(sign_in_link(rig.gateway, rig.origin, f"/ui/conversations/{agent.id}"))
    assert ADMIN_KEY not in link and status_with(rig, link.partition("=")[2]) == 401
    for _ in range(2):  # the second time, by its cookie
        page = rig.http.get(link, follow_redirects=True)
        assert "Find out why" in page.text and not page.url.query
    rig.http.post("/ui/sign-out")
    refused = rig.http.get(link, follow_redirects=True)
    assert refused.status_code == 401 and "has been used" in refused.text


def test_a_changed_or_expired_cookie_is_refused(serve, monkeypatch):
    rig = serve()
    valid = sign_in(rig, rig.key()).cookies[COOKIE]
    monkeypatch.setitem(keys.TOKEN_SECONDS, "sign-in", -1)
    rig.http.cookies.clear()
    expired = sign_in(rig, rig.key()).headers["set-cookie"].partition(";")[0].partition("=")[2]
    assert [status_with(rig, value) for value in (valid, expired, valid[:-1], "..", "\xff.a.b")] == [200, *[401] * 4]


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


@pytest.mark.parametrize("headers", [{"origin": "http://elsewhere.invalid"}, {"origin": "null"}])
def test_other_sites_can_neither_read_nor_pin(rig, headers):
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
    response = rig.http.get(f"/ui/{place}")
    policy = response.headers["content-security-policy"]
    assert response.status_code == status and response.text.startswith("<!doctype html>")
    assert "default-src 'none'" in policy and "unsafe" not in policy and response.headers["cache-control"] == "no-store"
