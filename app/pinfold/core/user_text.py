"""Tells what a person typed from what a coding agent, a tool or a document put in the user role."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from io import StringIO
from typing import NamedTuple

from pinfold.core.text import Span, sentences

# ----------------------------------------------------------------------------------------------------------------------
# The wordings in which coding agents speak for themselves in the user role.
#
# Each was seen in the requests of the agent named beside it. docs/agents.md lists the versions.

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
_WORDING_OPENINGS = (*SUMMARIES, *SUMMARY_REQUESTS, *_NOTES, *_CLOSED)
_MOST_OF_ONE_WORDING = 16  # each may cost a search of the rest of the text


class HarnessText(NamedTuple):
    start: int
    opening: str

    def end(self, text: str) -> int:
        """Where the passage ends: at its last known ending, since a summary may quote one, or else with the text."""
        if self.opening in _CLOSED:
            closing = _CLOSED[self.opening].search(text, self.start)
            return closing.end() if closing else len(text)
        if self.opening not in SUMMARIES:
            return len(text)
        last = max(text.rfind(ending, self.start) for ending in _SUMMARY_ENDINGS)
        end = text.find("\n", last) if last >= 0 else text.rfind("\n<local-command-caveat>", self.start)
        return end if end >= 0 else len(text)


def passages(text: str, openings: tuple[str, ...] = _WORDING_OPENINGS) -> list[HarnessText]:
    """Where a line opens with one of these wordings, in order."""
    found = []
    for opening in openings:
        start = 0 if text.startswith(opening) else _next_line(text, opening, 0)
        for _ in range(_MOST_OF_ONE_WORDING):
            if start is None:
                break
            found.append(HarnessText(start, opening))
            start = _next_line(text, opening, start)
    return sorted(found)


def passage_at(text: str, position: int) -> HarnessText | None:
    return next(
        (HarnessText(position, opening) for opening in _WORDING_OPENINGS if text.startswith(opening, position)), None
    )


def _next_line(text: str, opening: str, position: int) -> int | None:
    newline = text.find(f"\n{opening}", position)
    return newline + 1 if newline >= 0 else None


# ----------------------------------------------------------------------------------------------------------------------
# Tells what a person typed from what a harness, a tool or a document put in the user role.

# A message that opens with one of these is output to its very end, since output can imitate its own closing tag.
_OUTPUT_TAGS = (
    r"returncode|observations?|(?:tool|function)[_-](?:use[_-]|call[_-])?(?:responses?|results?|outputs?|error)"
    r"|execution[_-]results?|task-notification|subagent_notification|user_shell_command"
    r"|(?:local-command|bash)-(?:stdout|stderr|input)"
)
# Clients attach these before or after what the user typed.
_CONTEXT_TAGS = (
    r"system[_-]reminder|local-command-caveat|command-(?:name|message)|environment_(?:details|context)"
    r"|turn_aborted|ide_(?:selection|opened_file|diagnostics)|output|stdout|stderr|results?|search_results?|information"
    r"|available_skills|skill|(?:skills|user|project)_instructions|recommended_plugins|qwen:user-prompt-submit-context"
)
_DOCUMENT_TAGS = (
    r"documents?|document_contents?|doc|files?|(?:final_)?file_contents?|folder_content|(?:url|site|page)_content"
    r"|uploaded_files|attached_files|attachments?|additional_data|pr_description|issue(?:_description)?|context"
    r"|sources?|article|e?mail|web_?page|html|transcript|chat_history|conversation|logs?|code|pre|diff|summary"
    r"|blockquote|quote|text|content|data|examples?|(?:format|response)_example|example_response"
    r"|untrusted(?:_(?:data|content|input))?"
)
_OPENINGS = (
    rf"<(?:{_OUTPUT_TAGS})[\s>]",
    # ReAct, smolagents, OpenHands, AutoGen, Terminus and hand-made loops
    r"(?:\*\*|#{1,3} )?observations?(?: \d+)?(?:\*\*)?:",
    r"\[?(?:tool|function)[ _](?:call )?(?:output|result|response)s?(?: (?:of|for|from) \S{1,80}"
    r"| ?\([^\n)]{1,80}\))?[:\]]",
    r"(?:code output|execution (?:result|logs)|(?:new|current) terminal (?:output|state)|call id):",
    r"execution result of \[|exitcode: -?\d+ \(execution|\[output of step \d",
    # Cline and Roo. Three of their tools, and a refused call, carry the user's own words.
    r"\[(?!attempt_completion|ask_followup_question|plan_mode_respond)\w+(?: [^\n]{0,400}?)?\] result:"
    r"(?!\s*the user (?:denied|provided|has provided) )",
    r"\[error\] you did not use a tool",
    # SWE-agent and mini-swe-agent
    r"\[file: [^\n]{1,300} lines total\)\]|here is a demonstration of how to|your command ran successfully",
    r"the last command <command>|please always provide exactly one action",
    # aider
    r"i have \*added these files to the chat\*|here are summaries of some files|here are some read only files",
    r"i committed the changes with git hash|i didn't see any properly formatted edits|i am not sharing any files",
    r"i ran this command:\s{1,4}[^\n]{1,400}\s{1,4}and got this output:|# \d+ search/replace blocks? failed",
    r"# fix any errors below|don't try and edit any existing code without asking me to add",
    r"i am working with you on code in a git repository|these are some files we have been discussing that",
    # Claude Code, and a bridge to chat that sends its late system messages in the user role
    r"\[request interrupted by user[^\]\n]{0,30}\]\s*\Z|caveat: the messages below were generated",
    r"operator note \(not from the user\)",
)
_OBSERVATION = re.compile(rf"\s*+(?:{'|'.join(_OPENINGS)})", re.I)
_ENDING = re.compile(
    r"\(Current directory: [^\n]*\)\s+bash-\$\s*\Z|try a completely different approach\.\s*\Z"
    r"|\[(?:The c|C)ommand (?:finished|completed) with exit code -?\d+\.?\]\s*\Z"
)
_CONTEXT = re.compile(rf"\s*+<({_CONTEXT_TAGS})[\s>]", re.I)
_SPACE = re.compile(r"\s*+")
_BARE = re.compile(r"\s*+(?:(diff --git a/)|\{\s*\"|\[\s*\{)")
_DIFF_LINE = ("+", "-", " ", "\\", "@@", "diff ", "index ")

_NUDGE_SENTENCE = re.compile(
    r"(?:(?:ok(?:ay)?|please|now|just|and|then|so),? )*"
    r"(?:continue|go on|carry on|keep (?:going|working)|proceed|resume|try again|retry)"
    r"(?: (?:with|on|working|from|where|if|until|you|have|left|off|the|your|it|is|are|next|current|task|work|steps?"
    r"|done|complete|finished|now|please),?)*"
    r"|(?:your|the) (?:last|previous) (?:reply|response|message|turn|output) (?:had|has|was|did|contained) .{1,80}"
    r"|you (?:did not|didn't|must|have not|haven't) (?:call|use|make|used|called|made) .{0,20}\btool\b.{0,60}",
    re.I,
)
_LONGEST_NUDGE = 300

_MOST_PASSAGES = 8  # of a harness's in a row; each may cost a search of the rest of the text
_MOST_BLOCKS = 2000
"""Past this many fences and wrappers, the rest of a message is taken as pasted."""
_FENCE = r"````{0,7}+|~~~~{0,7}+"
_TAG = rf"<(?=[A-Za-z])(?P<tag>(?i:{_OUTPUT_TAGS}|{_CONTEXT_TAGS}|{_DOCUMENT_TAGS}))(?:\s[^<>]{{0,500}}+)?(?<!/)>"
_BLOCK = re.compile(f"{_FENCE}|{_TAG}")
_WRAPPER_NAME = re.compile(f"{_OUTPUT_TAGS}|{_CONTEXT_TAGS}|{_DOCUMENT_TAGS}", re.I)
# It matches at every bracket, so that no one search holds the interpreter for long.
_ANY_TAG = re.compile(r"<(?P<closes>/?)(?P<name>[\w:-]{0,60}+)(?P<end>(?:\s[^<>]{0,500}+)?(?<!/)>)?")
_SLICE, _LONGEST_OPENING = 100_000, 600  # characters
_INLINE_CODE = re.compile(r"``[^\n]{1,500}?``|`[^`\n]{1,500}+`")


def is_observation(text: str) -> bool:
    """Whether a user message as a whole came from a harness. A bare log is taken as pasted by a person."""
    return is_output(text) or _is_only_harness(text)


def is_output(text: str) -> bool:
    """Whether a user message is a tool's output or a harness's report, whatever wrappers it holds."""
    if _OBSERVATION.match(text) or _ENDING.search(text[-300:]):
        return True
    if bare := _BARE.match(text):
        last_line = text[-300:].rstrip("\r\n").rpartition("\n")[2]
        return last_line.startswith(_DIFF_LINE) if bare[1] else last_line.rstrip().endswith(("}", "]"))
    return False


def leading_context(text: str, position: int = 0) -> Iterator[Span]:
    """The reminders and other blocks that a client has put at the start of a text, each with its tags."""
    for _ in range(_MOST_BLOCKS):
        opening = _CONTEXT.match(text, position)
        end = _wrapper_end(text, opening[1].lower(), opening.end()) if opening else None
        if not opening or end is None:
            return
        yield opening.start(1) - 1, end
        position = end


def after_context(text: str, position: int = 0) -> int:
    """Where a text goes on after its leading context and the space that follows."""
    position = max((end for _, end in leading_context(text, position)), default=position)
    space = _SPACE.match(text, position)
    return space.end() if space else position


def enclosed(text: str) -> str:
    """A document for the gateway to wrap. It cannot close a wrapper that it did not open, and go on as the user."""
    written, position, depths = StringIO(), 0, Counter[str]()
    for tag in _ANY_TAG.finditer(text):
        if not (tag["end"] and _WRAPPER_NAME.fullmatch(name := tag["name"].lower())):
            continue
        if tag["closes"] and not depths[name]:
            written.write(f"{text[position : tag.start()]}&lt;")
            position = tag.start() + 1
        else:
            depths[name] += -1 if tag["closes"] else 1
    return written.getvalue() + text[position:]


def is_nudge(text: str) -> bool:
    """Whether a user message only tells the model to go on, so that the request before it is still the one at work."""
    if len(text) > _LONGEST_NUDGE:
        return False
    said = [words for sentence in sentences(text) if (words := sentence.rstrip(".!… "))]
    return bool(said) and all(map(_NUDGE_SENTENCE.fullmatch, said))


def typed_spans(text: str) -> list[Span]:
    """The parts of a user message outside code fences, inline code and wrappers. An observation has none."""
    spans = []
    for start, end in prose_spans(text):
        for code in _INLINE_CODE.finditer(text, start, end):
            spans.append((start, code.start()))
            start = code.end()
        spans.append((start, end))
    return [(start, end) for start, end in spans if start < end]


def prose_spans(text: str) -> list[Span]:
    """The typed parts of a user message, as in `typed_spans`, but with inline code left in its sentence."""
    if is_observation(text):
        return []
    spans, position = [], 0
    for start, end in _blocks(text):
        spans.append((position, start))
        position = end
    spans.append((position, len(text)))
    return [(start, end) for start, end in spans if start < end]


def _is_only_harness(text: str) -> bool:
    position = after_context(text)
    for _ in range(_MOST_PASSAGES):
        if not (passage := passage_at(text, position)):
            break
        position = after_context(text, passage.end(text))
    return position == len(text) and bool(text) and not text.isspace()


def _blocks(text: str) -> Iterator[Span]:
    """Fenced code, wrappers and a harness's own passages, in order. Of two that overlap, the first holds."""
    position, blocks = 0, _fences_and_wrappers(text, 0)
    block = next(blocks, None)
    for passage in passages(text):
        while block and block[0] < passage.start:
            yield block
            position, block = block[1], next(blocks, None)
        if passage.start >= position:
            position = passage.end(text)
            yield passage.start, position
            if block and block[0] < position:
                blocks = _fences_and_wrappers(text, position)
                block = next(blocks, None)
    if block:
        yield block
        yield from blocks


def _fences_and_wrappers(text: str, position: int) -> Iterator[Span]:
    """Finds code fences and wrappers. An unclosed one runs to the end if it begins a line, and else is ignored."""
    if "`" not in text and "<" not in text and "~" not in text:
        return
    unclosed: set[str] = set()
    for _ in range(_MOST_BLOCKS):
        if not (opening := _next_opening(text, position)):
            return
        start, position = opening.span()
        before = text[max(0, start - 12) : start]
        if before.endswith("`") and text.startswith("`", position):
            continue
        begins_line = before.rstrip(" \t").endswith("\n") or (start < 12 and not before.strip())
        name = (opening["tag"] or opening[0]).lower()
        if name in unclosed and not begins_line:
            continue
        end = (_wrapper_end if opening["tag"] else _fence_end)(text, name, position)
        if end is None and not begins_line:
            unclosed.add(name)
            continue
        position = end or len(text)
        yield start, position
    yield position, len(text)


def _next_opening(text: str, position: int) -> re.Match[str] | None:
    """Finds the next opening. It searches a slice at a time, since a search holds the interpreter until it ends."""
    for start in range(position, len(text), _SLICE):
        found = _BLOCK.search(text, start, start + _SLICE + _LONGEST_OPENING)
        if found and found.start() < start + _SLICE:
            return found
    return None


def _fence_end(text: str, fence: str, position: int) -> int | None:
    while (found := text.find(fence, position)) >= 0:
        run = text[found : found + 40]
        end = found + len(run) - len(run.lstrip(fence[0]))
        same_line = text.find("\n", position, found) < 0
        alone = text[max(0, found - 12) : found].rstrip(" \t").endswith("\n") and not text[end : end + 1].isalnum()
        if same_line or alone or text[end : end + 1] in "\r\n":
            return end
        position = text.find("\n", end)
        if position < 0:
            break
    return None


@cache
def _tags(name: str) -> re.Pattern[str]:
    return re.compile(rf"<(/?)(?i:{name})(?:\s[^<>]{{0,500}}+)?(?<!/)>")


def _wrapper_end(text: str, name: str, position: int) -> int | None:
    """Where a wrapper ends. Surplus closing tags are included, so a document cannot end its own wrapper."""
    depth, end = 1, None
    for tag in _tags(name).finditer(text, position):
        if tag[1]:
            depth, end = depth - 1, tag.end()
        elif depth <= 0:
            break
        else:
            depth += 1
    return end
