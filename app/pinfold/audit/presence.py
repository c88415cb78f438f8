"""Presence: every active pin is in every prompt."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from pinfold.audit.causes import fact
from pinfold.audit.commits import LoggedCommit
from pinfold.audit.diff import Diff, deferred_tools
from pinfold.audit.findings import Findings
from pinfold.audit.registry import PinHistory
from pinfold.core.markers import quote
from pinfold.core.pin import Pin
from pinfold.protect.verify import verify, verify_translation
from pinfold.wire.body import assemble

GRACE = 2_000_000
"""Microseconds. A pin's change is stamped before it commits, and by another replica's clock."""

Seen = Literal["present", "missing", "unapplied"]
Version = tuple[str, int]
"""A pin's id and its version's number."""


@dataclass
class Presence:
    history: PinHistory
    findings: Findings
    seen: dict[Version, dict[str, Seen]] = field(default_factory=lambda: defaultdict(dict))
    """For each version of a pin, the turns in which it was active."""

    def check_carried(self, commit: LoggedCommit) -> None:
        """A marked or detected pin leaves its branch only by a release or a demotion."""
        before, after = commit.base.snapshot.pins, commit.snapshot.pins
        if before is after:
            return
        for pin in set(after).difference(before):
            self.history.check_listed(pin)
        demoted = {fact(event, "pin") for event in commit.events if event.type == "pin.demoted"}
        latest = max((event.created_at for event in commit.events), default=0) + GRACE
        for gone in {pin.id for pin in before} - {pin.id for pin in after} - demoted:
            if self.history.released.get(gone, latest) >= latest:
                message = f"Pin {gone} left its branch, though it was neither released nor demoted."
                self.findings.add("pin_absent", message, commit.turn, pin=gone)
                self.seen[gone, 1][commit.turn] = "missing"

    def check_round(self, diff: Diff, wire: str | None) -> None:
        commit = diff.commit
        registry = self._registry(commit)
        if commit.snapshot.mode == "apply":
            self._verify(diff, wire, [*registry, *_in_their_roles(commit)])
            return
        for pin in registry:
            self._note(pin, commit, "unapplied")
        for pin in commit.snapshot.pins:
            held = _client_holds(diff, pin)
            self._note(pin, commit, "present" if held else "missing")
            if not held:
                message = f"The client itself dropped pin {pin.id}, and this profile puts nothing back."
                self.findings.add("client_dropped", message, commit.turn, pin=pin.id)

    def _registry(self, commit: LoggedCommit) -> list[Pin]:
        """What the tables and events required when the turn read its pins, and whatever more the turn says it read."""
        last = commit.events[-1] if commit.events else None
        read_at, owned = fact(last, "pins_read"), bool(fact(last, "owned"))
        claimed = {pin.id: pin for pin in commit.snapshot.registry}
        if not isinstance(read_at, int):
            return list(claimed.values())  # its event is lost or altered, which replay reports
        settled = {(pin.id, pin.version) for pin in commit.base.snapshot.registry}
        required = dict(claimed)
        for name, timeline in self.history.timelines.items():
            forms = timeline.between(read_at - GRACE, read_at + GRACE, owned, fact(last, "within"))
            # A version that an earlier turn saw had committed, so no form before it can have been read.
            seen = (at for at, form in enumerate(forms) if form and (name, form.version) in settled)
            forms = forms[next(seen, 0) :]
            if name in claimed and any(form and form.text == claimed[name].text for form in forms):
                continue
            if all(forms) and forms[-1]:
                required[name] = forms[-1]
        return list(required.values())

    def _verify(self, diff: Diff, wire: str | None, pins: list[Pin]) -> None:
        commit, snapshot = diff.commit, diff.commit.snapshot
        if not pins and snapshot.sent == snapshot.received:
            return
        named = {pin.id: pin for pin in pins}
        absent = set()
        for fault in _faults(diff, wire, pins):
            if pin := next((word for word in fault.split() if word in named), None):
                absent.add(pin)
                self.findings.add("pin_absent", f"Pin {pin} is missing or out of place.", commit.turn, pin=pin)
            else:
                self.findings.add("implicit_absent", f"In the prompt, {fault}.", commit.turn)
        for name, found in named.items():
            self._note(found, commit, "missing" if name in absent else "present")

    def _note(self, pin: Pin, commit: LoggedCommit, seen: Seen) -> None:
        turns = self.seen[pin.id, pin.version]
        if turns.get(commit.turn) != "missing":
            turns[commit.turn] = seen


def _faults(diff: Diff, wire: str | None, pins: list[Pin]) -> list[str]:
    api, snapshot = diff.commit.api, diff.commit.snapshot
    sent, received = b"".join(snapshot.sent), _protected_part(diff)
    deferred = deferred_tools(diff.commit.causes.standing)
    if api == "chat":
        return verify(sent, received, pins, deferred)
    chat = b"".join(snapshot.prompt or snapshot.sent)
    return verify_translation(api, sent, chat, received, pins, deferred, same_api=wire == api)


def _in_their_roles(commit: LoggedCommit) -> Iterable[Pin]:
    """A pinned assistant or tool message that its client dropped is sent as a quotation, in the user role."""
    for pin in commit.snapshot.pins:
        yield pin if pin.role == "user" or pin.number in commit.snapshot.history else replace(pin, role="user")


def _protected_part(diff: Diff) -> bytes:
    """The request without the messages that the verifier skips, since parsing them for every turn is quadratic."""
    request = diff.commit.request
    system = filter(diff.reader.is_system, request.messages[1:])
    fields = {"tools": request.fields.get("tools", b"null"), "messages": b""}
    return b"".join(assemble(fields, [*request.messages[:1], *system]))


def _client_holds(diff: Diff, pin: Pin) -> bool:
    messages, place = diff.commit.sent.messages, diff.places.get(pin.number or 0)
    likely = [] if place is None else messages[place : place + 1]
    return any(pin.text.strip() in quote(diff.reader.message(raw).text) for raw in (*likely, *messages))
