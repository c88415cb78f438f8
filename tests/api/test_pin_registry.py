"""Named pins, and a pin's size against the window, over REST and from the command."""

from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import select, update

from pinfold.store.tables import pin_versions, pins
from tests.support.audit import assert_clean
from tests.support.command import pinfold
from tests.support.rig import WINDOW, build_log

TOO_LARGE = build_log(1, lines=400)


def balance(amount, **more):
    return {"kind": "state", "name": "balance", "text": f"Balance: {amount} EUR.", **more}


def test_a_name_makes_versions_within_its_scope_even_when_writers_race(serve, database):
    rig = serve(database)
    with ThreadPoolExecutor(6) as pool:
        saved = list(pool.map(lambda amount: rig.api("POST", "/pins", balance(amount, user="ada")), range(6)))
    assert len({pin["id"] for pin in saved}) == 1 and sorted(pin["version"] for pin in saved) == [1, 2, 3, 4, 5, 6]
    other = rig.api("POST", "/pins", balance(77, user="bo"))
    rig.api("POST", "/pins", balance(90, user="ada"))
    agent = rig.agent(user="ada")
    seen = agent.step().seen
    assert seen.count("Balance:") == 1 and "90 EUR" in seen
    assert_clean(rig, agent.id)

    moved = rig.http.put(f"/api/v1/pins/{other['id']}", json={"user": "ada"})
    assert (moved.status_code, moved.json()["error"]["code"]) == (409, "pin_name_taken")
    rig.api("DELETE", f"/pins/{other['id']}")
    assert rig.api("POST", "/pins", balance(5, user="bo"))["id"] != other["id"]


def test_a_configured_name_is_kept_from_rest_also_after_an_upgrade(serve):
    first = serve(pins=[balance(1), {"kind": "policy", "text": "Be brief."}])

    def as_released(connection):
        connection.execute(update(pins).values(name_key=None, file_key=None))
        for row in connection.execute(select(pin_versions)).all():
            data = row.data.replace(b',"name":"balance"', b"")
            assert b"name" not in data
            connection.execute(update(pin_versions).where(pin_versions.c.pin == row.pin).values(data=data))

    first.write(as_released)
    rig = serve(pins=[balance(1), {"kind": "policy", "text": "Be brief."}])
    assert [pin["version"] for pin in rig.api("GET", "/pins")["data"]] == [1, 1]
    assert rig.http.post("/api/v1/pins", json=balance(2)).json()["error"]["code"] == "pin_configured"


def test_the_size_foretells_whether_requests_are_refused(serve):
    rig = serve()
    for lines, fits, warns in ((4, True, False), (160, True, True), (400, False, True)):
        agent = rig.agent()
        pin = {"kind": "policy", "text": build_log(1, lines), "conversation": agent.id}
        size = rig.api("POST", "/pins/size", pin)
        assert (size["window"], size["fits"], bool(size["warning"])) == (WINDOW, fits, warns)
        assert bool(rig.api("POST", "/pins", pin)["warning"]) == warns
        assert agent.send().response.is_success == fits


def test_pins_that_fit_alone_are_sized_together_but_a_version_not_with_itself(serve):
    rig = serve()
    half = {"kind": "policy", "text": build_log(1, 160), "name": "manual"}
    rig.api("POST", "/pins", half)
    assert rig.api("POST", "/pins/size", half)["fits"]
    assert rig.api("POST", "/pins/size", {**half, "name": "other", "user": "ada"})["fits"] is False


def test_the_command_reads_a_file_or_its_input_and_stops_at_a_pin_that_cannot_fit(serve, tmp_path):
    rig = serve()

    def add(*arguments, input=""):
        return pinfold("pin", "add", "--name", "rules", *arguments, "--url", rig.origin, input=input)

    def texts():
        return [pin["text"] for pin in rig.api("GET", "/pins")["data"]]

    file = tmp_path / "rules.txt"
    file.write_bytes("Première règle.\r\nSecond.\r\n".encode("utf-8-sig"))
    assert add("--file", file).returncode == 0
    refused = add("--file", "-", input=TOO_LARGE)
    assert refused.returncode == 2 and "The window has 4,096" in refused.stderr
    assert texts() == ["Première règle.\nSecond."]
    assert "warning" in add("--file", "-", "--force", input=TOO_LARGE).stderr and texts() == [TOO_LARGE]
    file.write_bytes("Règle.".encode("utf-16"))
    assert "not UTF-8" in add("--file", file).stderr
