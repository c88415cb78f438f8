"""The entries of the append-only log, and every type that they may have."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

# ----------------------------------------------------------------------------------------------------------------------
# An entry in the append-only log.


class Event(Struct, frozen=True):
    """One entry of the log. It outlives erasure, so no field holds a conversation's text or a client's id."""

    type: str
    actor: str
    reason: str
    refs: tuple[str, ...] = ()
    tokens_before: int | None = None
    tokens_after: int | None = None
    data: dict[str, Any] = {}

    def observed(self) -> "Event":
        """This event, flagged as only what would have been done."""
        return replace(self, data={**self.data, "observed": True})


# ----------------------------------------------------------------------------------------------------------------------
# Every type of event, with its meaning. Stored logs and their readers rely on these names, so none is ever changed.

EVENT_TYPES = {
    "turn.sent": "A round is about to go upstream.",
    "turn.completed": "The client has its reply.",
    "turn.failed": "The turn ended in an error, or the client left.",
    "round.completed": "The backend answered a hidden round.",
    "round.refused": "The backend refused a round, which the gateway mends and sends again.",
    "side.sent": "A side call is about to go upstream.",
    "side.completed": "A side call was answered.",
    "side.failed": "A side call failed.",
    "edit.offloaded": "A long message is shown in part.",
    "edit.compressed": "A message is shown in a shorter form.",
    "edit.folded": "Messages gave way to notes in their own words. The reason says why, if a note was wanted.",
    "edit.summarized": "Messages gave way to text that a model wrote. `data.note`: it has a fresh note.",
    "edit.recalled": "Earlier text was brought into the prompt.",
    "edit.rewritten": "A model rewrote a message. With `data.size_note`, `editor` only told it the prompt's size.",
    "edit.restored": "A message is whole again.",
    "edit.withdrawn": "An added block or a hidden round left the prompt.",
    "edit.rejected": "An edit was refused, or a summary marked. `data.protected`: it aimed at protected text.",
    "request.pinned": "Pins are added to the prompt.",
    "request.tools_deferred": "Under `defer_tools`, the client's tools at the places in `data.deferred` are left out.",
    "request.tools_added": "The proxy's tools are added.",
    "request.instructed": "The profile's instructions are added.",
    "request.steered": "The profile sets request fields.",
    "request.capped": "The last round of a turn may call no tool.",
    "request.clamped": "The output limit is lowered to fit the window.",
    "request.output_capped": "The output limit is lowered to the model's own.",
    "request.usage_asked": "A stream is asked for its usage.",
    "request.salted": "The tenant's `cache_salt` is added.",
    "request.quoted": "Text that imitates the gateway's markers is flagged.",
    "request.hosted_tool_dropped": "A tool that only a provider can run is left out.",
    "request.renamed": "A field goes under the name that the backend knows.",
    "request.withheld": "Fields that the backend refuses are left out.",
    "request.untranslated": "Hints with no place in the backend's API are left out.",
    "request.system_as_user": "A later system message goes in the user role, as the backend demands.",
    "request.media_as_user": "A tool's images and files follow its result in the user role, as chat demands.",
    "request.reordered": "A system message, or text added to a result, moves to the nearest place that the API allows.",
    "request.prefill_trimmed": "White space is removed from the end of a reply that is to be continued.",
    "request.tools_kept_loaded": "Deferred tools are sent in full, as the result that loaded them has left the prompt.",
    "request.compaction_off": "The provider's own compaction or truncation is switched off.",
    "request.breakpoints_added": "Cache breakpoints are added.",
    "request.thinking_removed": "Thinking that the backend would refuse is left out.",
    "request.thinking_capped": "The thinking budget is lowered below the output limit.",
    "request.thinking_off": "Thinking is off for one turn, since the call that awaits its result has none.",
    "request.thinking_unbound": "The provider is asked to drop thinking whose signature an edit has voided.",
    "request.spliced": "A hidden round joined the branch.",
    "request.branched": "A sub-agent or a request for a summary began a thread of its own, under the same pins.",
    "request.trimmed": "The client dropped or rewrote messages.",
    "request.unfolded": "The view was planned anew.",
    "request.refused": "Under `observe`, the request would have been refused.",
    "pin.created": "A pin was registered, marked or detected.",
    "pin.updated": "A pin has a new version.",
    "pin.released": "An operator released a pin.",
    "pin.ended": "A user took back a rule that they had typed, or asked for what it put off.",
    "pin.demoted": "A marked or detected pin was replaced, or is past its cap, and is now optional text.",
    "pin.dropped": "Under `observe`, the client's history no longer shows a pin.",
    "guard.blocked": "A call broke a guard.",
    "guard.held": "A call waits for the user's yes or an admin's approval.",
    "hold.approved": "An admin approved a held call.",
    "hold.denied": "An admin denied a held call.",
    "hold.declined": "The user did not allow a held call.",
    "hold.released": "A held call was let through.",
    "tool.called": "One of the proxy's tools ran.",
    "policy.failed": "A policy failed, and the turn went on without it.",
    "undo.requested": "An operator asked to take back an edit.",
    "reply.tool_leaked": "The backend left a call to a proxy tool unparsed.",
    "reply.marker_copied": "A call was stopped, because it would have saved text with the gateway's gaps in it.",
    "reply.undercounted": "The backend reported far fewer tokens than were sent, so it may have cut the prompt.",
    "reply.overcounted": "The backend reported far more tokens than were sent. The figure is not used.",
    "conversation.erased": "A conversation's text was erased.",
    "user.erased": "A user's conversations, memories and pins were erased.",
    "memory.deleted": "An operator deleted a memory.",
    "key.created": "A key was made.",
    "key.revoked": "A key was revoked.",
}
