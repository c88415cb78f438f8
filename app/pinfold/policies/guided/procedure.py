"""The stages of the `guided` profile, and which tool call leads from one to the next."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

MOST_SEARCHES = 15
MOST_EMPTY_SEARCHES = 6

_READS = ("readChunk", "readMultiChunks")
_WRITES = ("note", "updateNote", "memorize", "updateMemory")


class Stage(NamedTuple):
    next_stage: dict[str, str]
    """The tools that it allows, each with the stage that follows."""
    advice: str
    """What the model is told to do, after "now"."""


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
        """The progress after a call that succeeded. `found` says whether a search had any match."""
        progress = replace(self, stage=STAGES[self.stage].next_stage[tool], since=round + 1)
        if tool in _WRITES:
            return replace(progress, spent=True)
        if tool != "searchContext":
            return progress
        progress = replace(progress, searches=self.searches + 1, empty=0 if found else self.empty + 1)
        if progress.searches >= MOST_SEARCHES:
            return replace(progress, stage="answer")
        if found:
            return progress
        return replace(progress, stage="choose" if progress.empty >= MOST_EMPTY_SEARCHES else self.stage)

    def resumed(self) -> "Progress":
        """The progress with which a later turn goes on with the same request. The counts start again."""
        return Progress(self.request, "choose" if self.stage == "answer" else self.stage, spent=self.spent)

    def skipping(self, client_tools: Collection[str]) -> "Progress":
        """Skips the stages whose tools are all the client's, since the gateway never runs those."""
        stage = self.stage
        while stage not in ("choose", "answer") and all(tool in client_tools for tool in STAGES[stage].next_stage):
            stage = next(iter(STAGES[stage].next_stage.values()))
        return replace(self, stage=stage)
