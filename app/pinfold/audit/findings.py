"""What an audit found wrong."""

from dataclasses import dataclass

MOST_FINDINGS = 100


@dataclass
class Finding:
    code: str
    """Of presence: `pin_absent`, `implicit_absent` (a system message or a tool changed) or `client_dropped`. Of
    attribution: `unexplained_` and what it is. Of replay: the part, and how it is wrong, such as `event_altered`."""
    message: str
    """Holds no text from the conversation."""
    turn: str | None = None
    """The first turn that it was found in."""
    pin: str | None = None
    event: int | None = None
    turns: int = 0
    """How many turns it was found in."""


class Findings:
    """One fault that lasts for many turns is one finding."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], tuple[Finding, set[str]]] = {}
        self.added = 0

    def add(
        self, code: str, message: str, turn: str | None = None, *, pin: str | None = None, event: int | None = None
    ) -> None:
        self.added += 1
        finding, turns = self._found.setdefault((code, message), (Finding(code, message, turn, pin, event), set()))
        if turn:
            turns.add(turn)
            finding.turn, finding.turns = min(turn, finding.turn or turn), len(turns)

    def first(self) -> list[Finding]:
        found = [finding for finding, _ in self._found.values()]
        return sorted(found, key=lambda finding: finding.turn or "")[:MOST_FINDINGS]
