"""The wordings in which coding agents speak for themselves in the user role.

Each was seen in the requests of the agent named beside it. docs/agents.md lists the versions.
"""

import re
from typing import NamedTuple

SUMMARIES = (
    "This session is being continued from a previous conversation",  # Claude Code
    "Another language model started to solve this problem",  # Codex
    "The conversation history before this point was compacted",  # pi
    "The following is a summary of a branch that this conversation came back from",
    "<state_snapshot>",  # Qwen Code
    "I spoke to you previously about a number of things.",  # aider
)
SUMMARY_REQUESTS = (
    "CRITICAL: Respond with TEXT ONLY. Do NOT call any tools.",  # Claude Code
    "Your task is to create a detailed summary of the conversation so far, paying",
    "You are performing a CONTEXT CHECKPOINT COMPACTION",  # Codex
    "You are the component that summarizes a conversation",  # Qwen Code
)
SUMMARISERS = (
    "You are a context summarization ",  # opencode and pi
    "*Briefly* summarize this partial conversation",  # aider
)
"""How the system prompt opens where an agent asks for a summary of a history that it has pasted into one message."""
SUBAGENT_NOTE = "Important Rules:\n - You operate in non-interactive mode: do not ask the user questions"
"""In the system prompt of Qwen Code's sub-agents, which no header tells from the main agent."""

_NOTES = (
    "Base directory for this skill:",  # Claude Code
    "This is how Claude Code surfaces messages the user sends mid-turn",
    "This is a side question from the user. You ",
    "Generate a concise, single-line task title of at most",  # Codex
    "Continue if you have next steps, or stop and ask for clarification",  # opencode
    "Recently accessed file (full current content embedded):",  # Qwen Code
    "To suggest changes to a file you MUST return the entire content",  # aider, after what was typed
    "# *SEARCH/REPLACE block* Rules:",
    "# File editing rules:",
    "# V4A Diff Format Rules:",
    "I switched to a new code base. Please don't consider the above files",
)
_CLOSED = {
    "The following skills are available": re.compile(r"\n\n(?![-*<\s])"),  # where the list ends
    "Tool loaded.": re.compile(r"\."),  # Claude Code, beside the result that loads a deferred tool
    "# AGENTS.md instructions": re.compile(r"</INSTRUCTIONS>"),  # Codex
    "--- Context from: ": re.compile(r"--- End of Context from: [^\n]{0,500}"),  # Qwen Code
}
# Translating to chat joins a message's parts, so only these words tell a summary from what was typed after it.
_SUMMARY_ENDINGS = (
    "read the full transcript at: ",  # Claude Code
    "The messages after this summary are the most recent",
    "Recent messages are preserved verbatim.",
    "Continue the conversation from where it left off",
    "Please continue the conversation from where we left",
    "Resume the prior task using the summary above.",  # Qwen Code
)
_OPENINGS = (*SUMMARIES, *SUMMARY_REQUESTS, *_NOTES, *_CLOSED)
_MOST_OF_ONE_WORDING = 16  # each may cost a search of the rest of the text


class Passage(NamedTuple):
    start: int
    opening: str

    def end(self, text: str) -> int:
        """With no known ending, it takes the rest of the text. A summary may quote its own, so the last counts."""
        if self.opening in _CLOSED:
            closing = _CLOSED[self.opening].search(text, self.start)
            return closing.end() if closing else len(text)
        if self.opening not in SUMMARIES:
            return len(text)
        last = max(text.rfind(ending, self.start) for ending in _SUMMARY_ENDINGS)
        end = text.find("\n", last) if last >= 0 else text.rfind("\n<local-command-caveat>", self.start)
        return end if end >= 0 else len(text)


def passages(text: str, openings: tuple[str, ...] = _OPENINGS) -> list[Passage]:
    """Where a line opens with one of these wordings, in order."""
    found = []
    for opening in openings:
        start = 0 if text.startswith(opening) else _next_line(text, opening, 0)
        for _ in range(_MOST_OF_ONE_WORDING):
            if start is None:
                break
            found.append(Passage(start, opening))
            start = _next_line(text, opening, start)
    return sorted(found)


def passage_at(text: str, position: int) -> Passage | None:
    return next((Passage(position, opening) for opening in _OPENINGS if text.startswith(opening, position)), None)


def _next_line(text: str, opening: str, position: int) -> int | None:
    newline = text.find(f"\n{opening}", position)
    return newline + 1 if newline >= 0 else None
