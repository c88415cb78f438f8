"""The state machine of the `guided` profile. Pure."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

MOST_SEARCHES = 15
MOST_EMPTY = 6

_READS = ("readChunk", "readMultiChunks")
_WRITES = ("note", "updateNote", "memorize", "updateMemory")


class Stage(NamedTuple):
    leads: dict[str, str]
    """The tools that it allows, each with the stage that follows."""
    advice: str


STAGES = {
    "analyze": Stage({"analyzeText": "plan"}, "call analyzeText"),
    "plan": Stage({"plan": "index"}, "call plan, with what you will search for"),
    "index": Stage({"buildIndex": "search"}, "call buildIndex"),
    "search": Stage({"searchContext": "aim"}, "call searchContext"),
    "aim": Stage({"plan": "read"}, "call plan, with the refs that you will read"),
    "read": Stage(dict.fromkeys(_READS, "write"), "call readChunk or readMultiChunks"),
    "write": Stage(
        dict.fromkeys(_WRITES, "choose"), "save what you found with note or updateNote; what you read is then cleared"
    ),
    "choose": Stage(
        {"searchContext": "aim", **dict.fromkeys(_READS, "write"), "readNote": "choose", "readMemory": "choose"},
        "answer, or else call searchContext, readChunk or readNote",
    ),
    "answer": Stage({}, "answer, with no more calls"),
}


class Progress(Struct, frozen=True):
    request: int | None
    """The message that it works on. A new request starts again."""
    stage: str = "analyze"
    searches: int = 0
    empty: int = 0
    """Searches in a row that found nothing."""
    since: int = 0
    """The round after the last call that succeeded."""
    spent: bool = False
    """Whether a write has made the steps before it ready for clean-up."""

    def after(self, tool: str, round: int, *, found: bool) -> "Progress":
        """For a call that succeeded."""
        progress = replace(self, stage=STAGES[self.stage].leads[tool], since=round + 1)
        if tool in _WRITES:
            return replace(progress, spent=True)
        if tool != "searchContext":
            return progress
        progress = replace(progress, searches=self.searches + 1, empty=0 if found else self.empty + 1)
        if progress.searches >= MOST_SEARCHES:
            return replace(progress, stage="answer")
        if found:
            return progress
        return replace(progress, stage="choose" if progress.empty >= MOST_EMPTY else self.stage)

    def resumed(self) -> "Progress":
        """For a later turn on the same request, after a client's tool has run. The limits are a turn's."""
        return Progress(self.request, "choose" if self.stage == "answer" else self.stage, spent=self.spent)

    def without(self, taken: Collection[str]) -> "Progress":
        """Skips the stages whose tools are all the client's, since the gateway never runs those."""
        stage = self.stage
        while stage not in ("choose", "answer") and all(tool in taken for tool in STAGES[stage].leads):
            stage = next(iter(STAGES[stage].leads.values()))
        return replace(self, stage=stage)
