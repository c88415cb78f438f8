"""Asserts that the log of an honest run passes its own audit."""

from urllib.parse import quote

CHECKS = ("presence", "attribution", "replay")


def audit(rig, conversation):
    return rig.api("GET", f"/conversations/{quote(conversation, safe='')}/audit")


def assert_clean(rig, conversation=None, *, allow=()):
    """Of one conversation, or of all. `allow` lists codes to expect, such as `client_dropped` under `observe`."""
    names = [conversation] if conversation else [c["id"] for c in rig.api("GET", "/conversations", limit=1000)["data"]]
    assert names, "there is no conversation to audit"
    for name in names:
        report = audit(rig, name)
        found = [finding for check in CHECKS for finding in report[check]["findings"] if finding["code"] not in allow]
        assert not found, found
        assert report["erased"] or all(report[check]["ok"] is not None for check in CHECKS), report
