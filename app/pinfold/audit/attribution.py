"""Attribution: every difference between what came in and what went out has an event."""

from pinfold.audit import translation
from pinfold.audit.diff import Diff
from pinfold.audit.findings import Findings
from pinfold.audit.matching import Piece
from pinfold.core.refs import name_runs, to_runs

_FIELD_CHARACTERS = 40


def check(diff: Diff, wire: str | None, findings: Findings) -> None:
    turn, snapshot = diff.commit.turn, diff.commit.snapshot
    if wire == "chat" and snapshot.received != snapshot.request:
        findings.add("unexplained_request", "The request that was compiled is not the one that the client sent.", turn)
    translation.check(diff.commit, findings)
    if (snapshot.prompt or snapshot.sent) == snapshot.request:
        return
    for piece in diff.pieces:
        if piece.change != "kept" and not piece.event:
            findings.add("unexplained_message", f"{_subject(piece)}, and no event says so.", turn)
    if folded := diff.folded_without_event():
        message = f"The fold of {name_runs(to_runs(folded))} has no event."
        findings.add("unexplained_message", message, turn)
    for field in diff.fields:
        if not field.event:
            message = f"The field `{field.name[:_FIELD_CHARACTERS]}` was changed, and no event says so."
            findings.add("unexplained_field", message, turn)


def _subject(piece: Piece) -> str:
    if piece.number is not None:
        return f"Message m{piece.number} was {piece.change}"
    if piece.source:
        return f"A system message was {piece.change}"
    return f"A block of {piece.change} text was sent" if piece.sent is not None else "A block of text was dropped"
