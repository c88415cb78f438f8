"""Writes the sections of a fold. Each holds the conversation's own words, under their ref and their speaker.

No model writes these. For the note that a model writes, see `compiler/model_note.py`.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from pinfold.compiler.analysis.passages import LONGEST_LINE, Action, ActionKey, Part, Passage, Span, is_id
from pinfold.compiler.fold.history import FoldedHistory
from pinfold.compiler.line_choice import GUTTER
from pinfold.core.message import Ref, marker

GAP = "…"
_NAMES_IN_A_ROW = 12  # messages with fewer share a row
_GUTTERS = re.compile(GUTTER.pattern, re.M)
_LIKE_A_LABEL = re.compile(r"(?<![^\n\r\v\f\x85\u2028\u2029])(?=[^\w\n\r]{0,4}m\d+(?:[:-]m?[\d-]+)?[,:]? [\w(])")
_SETTING = re.compile(r"[\w-]*(?:time|token|max)[\w-]*: [\d.]+|[\w-]+:(?: false| null)?", re.I)
_LONG_PATH = re.compile(r"([\w-]+: )[\w.~-]*/[^\n]*/([^/\s]+/[^/\s]+\.\w+)")
_SHORT_ARGUMENT = 40  # characters
_SHORT_RESULT = 48  # characters
_BESIDE_AN_ID = 60  # characters
_MOST_FILES = 25
_NOT_IN_A_NAME = re.compile(r"[^\w.@'-]")


@dataclass
class Kept:
    """What a fold has chosen, by message number."""

    story: dict[int, list[Passage]] = field(default_factory=lambda: defaultdict(list))
    """Passages that are told in their place among the messages."""
    calls: set[ActionKey] = field(default_factory=set)
    reference: dict[int, list[Passage]] = field(default_factory=lambda: defaultdict(list))


def _one_word(name: str) -> str:
    """A client chooses the names of speakers and tools, so they must not be able to close a label."""
    return _NOT_IN_A_NAME.sub("_", name)[:64]


def section(title: str, rows: Sequence[str]) -> list[str]:
    return [marker(title), *rows] if rows else []


def _told_arguments(action: Action, told: Container[str]) -> list[str]:
    """A call's arguments, less settings such as a time limit. What was `told` before is shortened or left out."""
    lines = [line for line in action.arguments.values() if not _SETTING.fullmatch(line)]
    if action.files and action.writes:  # the first line of a long argument says little beside the file
        lines = [line for line in lines if not line.endswith(f" {GAP}")] or list(action.files)
    kept = []
    for at, line in enumerate(lines):
        if line not in told or len(line) <= _SHORT_ARGUMENT:
            kept.append(line)
        elif path := _LONG_PATH.fullmatch(line):
            kept += [f"{path[1]}{GAP}/{path[2]}"]
        elif at == 0 or any(file in line for file in action.files):
            kept.append(line)
    return kept


class Notes:
    def __init__(self, history: FoldedHistory, longest_argument: int = LONGEST_LINE + 2) -> None:
        self.history, self._longest_argument = history, longest_argument

    def story(self, kept: Kept) -> list[str]:
        """The messages in order. It comes first, since a later fold mostly adds to its end and the cache holds."""
        history = self.history
        rows: list[str] = []
        folded, told = set(history.numbers), set[str]()
        missing: list[int] = []  # requests since the last row
        is_open = False  # the last row is a request
        reply = None  # the last one since that row
        if len(history.numbers) < len(history.folded):
            rows.append(marker(f"only some of the oldest messages, from m{history.folded[0]} on, are told"))
        first, last = (history.ordered.index(history.numbers[at]) for at in (0, -1))
        for number in history.ordered[first : last + 1]:
            own = self._rows(number, kept, told) if number in folded else self._standing(number)
            if own:
                rows += [*self._untold(reply if is_open and number in history.typed else None, missing), *own]
                missing, is_open, reply = [], number in history.typed, None
            elif number in history.typed:
                missing += [number] * history.is_request(number)
            elif history.role(number) == "assistant" and not missing:
                reply = number
        return [*rows, *self._untold(reply if is_open else None, missing)]

    def _untold(self, reply: int | None, requests: Sequence[int]) -> list[str]:
        """Marks for a reply, without which its request would look unanswered, and for requests that are left out."""
        rows = [] if reply is None else [f"m{reply} {self._speaker(reply)}: {GAP}"]
        if len(requests) > 1:
            return [*rows, marker(f"m{requests[0]}-m{requests[-1]}: {len(requests)} messages of the user's left out")]
        return [*rows, *(marker(f"m{number}, user: left out") for number in requests)]

    def _standing(self, number: int) -> list[str]:
        """A request that stays below the fold also opens the folded steps that it led to."""
        if number not in self.history.typed:
            return []
        label = marker(f"m{number}, {self._speaker(number)}; in full below these notes")
        return [f"{label} {self._abridged(number, self.history.facts[number].passages[:1])}"]

    def _rows(self, number: int, kept: Kept, told: set[str]) -> list[str]:
        history = self.history
        if history.role(number) == "assistant":
            return list(self._step(number, kept, told))
        if number in history.asked or not (text := self._text_and_media(number, kept)):
            return []
        speaker = self._speaker(number)
        return [f"{marker(f'm{number}, {speaker}') if number in history.typed else f'm{number} {speaker}:'} {text}"]

    def arguments(self, action: Action, told: Container[str]) -> list[str]:
        longest = self._longest_argument
        lines = (line if len(line) <= longest else line[:longest] + GAP for line in _told_arguments(action, told))
        # The items of a list each come under its name.
        lists = (list(items) for _, items in groupby(lines, lambda line: line.partition(": ")[0]))
        return [", ".join([first, *(line.partition(": ")[2] or line for line in rest)]) for first, *rest in lists]

    def _speaker(self, number: int) -> str:
        message = self.history.context.transcript[number]
        if message.role != "assistant" and number not in self.history.typed:
            return "result" if message.role == "tool" else "harness"
        return " ".join(filter(None, [message.role, _one_word(message.name)]))

    def _text_and_media(self, number: int, kept: Kept) -> str:
        text = self._abridged(number, kept.story.get(number, ()))
        media = self.history.facts[number].media
        if media and kept.story.get(number):
            return f"{text} {marker('left out: ' + ', '.join(media[:8]))}".lstrip()
        return text

    def _step(self, number: int, kept: Kept, told: set[str]) -> Iterator[str]:
        actions, passages = self.history.actions(number), kept.story.get(number, [])
        own = [passage for passage in passages if not any(passage.span.first in each.lines for each in actions)]
        if thought := [passage for passage in own if passage.part is Part.THOUGHT]:
            yield f"m{number} {self._speaker(number)} thought: {self._abridged(number, thought)}"
        if said := [passage for passage in own if passage.part is not Part.THOUGHT]:
            yield f"m{number} {self._speaker(number)}: {self._abridged(number, said)}"
        for action in actions:
            if action.key not in kept.calls:
                continue
            written = [passage for passage in passages if passage.span.first in action.lines]
            arguments = self.arguments(action, told)
            if written:  # it takes the place of the argument's first line
                arguments = [line for line in arguments if action.tool and not line.endswith(f" {GAP}")]
            told.update(action.arguments.values())
            row = " ".join(filter(None, [f"m{number}", _one_word(action.tool) or "ran", " | ".join(arguments)]))
            text = f"\n{self._abridged(number, written, action.lines)}\n" if written else " "
            yield (row + text + self._result(action, kept)).rstrip(" \n")

    def _result(self, action: Action, kept: Kept) -> str:
        history = self.history
        if (number := history.result_of(action)) is None:
            return ""
        text = self._text_and_media(number, kept) or self.short_result(action)
        if "\n" not in text and action.writes:
            for line in action.arguments.values():
                if len(value := line.partition(": ")[2]) > 20:
                    text = text.replace(value, GAP)
        text = "\n".join(filter(None, [history.bad_exit(number), text]))
        return f"→ m{number}: {text}" if text else f"→ m{number} {GAP}"

    def short_result(self, action: Action) -> str:
        """A result of a few words, which is told with its call whatever else is chosen. Else empty."""
        if (number := self.history.result_of(action)) is None:
            return ""
        start, end = self.history.content_start(number), len(self.history.facts[number].text)
        if end - start > _SHORT_RESULT or self.history.facts[number].media:
            return ""
        return self._plain(number, start, end).strip() or "(no output)"

    def text(self, number: int, passages: Sequence[Passage]) -> str:
        """These passages, each under its definition or heading, with a mark in each gap between them."""
        start = self.history.content_start(number)
        runs: list[tuple[int, int]] = []
        for span in sorted({span for passage in passages for span in (passage.under, passage.span) if span}):
            if runs and self._is_blank(number, runs[-1][1], span.start):
                runs[-1] = runs[-1][0], max(span.end, runs[-1][1])
            elif span.end > start:
                runs.append((max(span.start, start), span.end))
        return f"\n{GAP}\n".join(self._plain(number, first, last) for first, last in runs)

    def _abridged(self, number: int, passages: Sequence[Passage], lines: range | None = None) -> str:
        """The passages' text, with marks for what is missing around them among `lines`, or else their own kind."""
        if not (text := self.text(number, passages)):
            return ""
        start = self.history.content_start(number)
        alike = [
            each
            for each in self.history.facts[number].passages
            if each.span.end > start and (each.span.first in lines if lines else each.part is passages[0].part)
        ]
        has_start = min(passage.span.start for passage in passages) <= max(alike[0].span.start, start)
        has_end = max(passage.span.end for passage in passages) >= alike[-1].span.end
        return ("" if has_start else f"{GAP} ") + text + ("" if has_end else f" {GAP}")

    def _is_blank(self, number: int, start: int, end: int) -> bool:
        return end - start < 80 and not self._plain(number, start, end).strip()

    def _plain(self, number: int, start: int, end: int) -> str:
        known = self.history.facts[number]
        text = _GUTTERS.sub("", known.text[start:end]) if known.is_viewed else known.text[start:end]
        return _LIKE_A_LABEL.sub("(quoted) ", text)

    def state(self, tokens: int) -> list[str]:
        """The to-do list as it last stood, and the files written. Finished items give way first to the `tokens`."""
        history, todos = self.history, self.history.todos
        files = [f"{path} (m{number})" for path, number in history.written_files.items()][-_MOST_FILES:]
        changed = section("files that the agent's calls wrote to", [", ".join(files)] if files else [])
        items = todos.items if todos.number in history.numbers else []
        title = f"the agent's to-do list as of m{todos.number}"
        unfinished = [item for item in items if not item.is_closed]
        shorter = (unfinished[: len(unfinished) >> halvings] for halvings in range(len(unfinished).bit_length()))
        for listed in (items, *shorter):
            label = title if listed is items else f"{title}, less {len(items) - len(listed)} items"
            rows = section(label, [f"[{item.status}] {item.text}" for item in listed])
            for choice in (rows + changed, rows) if listed is not items or not unfinished else (rows + changed,):
                if history.context.count("\n".join(choice)) <= tokens:
                    return choice
        return []

    def running(self, started: Iterable[tuple[Action, str]]) -> list[str]:
        rows = [
            f"m{action.number} {_one_word(action.tool)} {' | '.join(action.arguments.values())[:80]} → id {handle}"
            for action, handle in started
        ]
        return section("started, and not seen to end", rows)

    def reference(self, kept: Kept) -> list[str]:
        rows = []
        for number in self.history.numbers:
            if passages := kept.reference.get(number):
                spans: list[Span] = [passage.span for passage in passages]
                first, last = min(span.first for span in spans), max(span.last for span in spans)
                ref = Ref(number, first + 1, last + 1) if self.history.facts[number].same_lines else Ref(number)
                rows += [f"{ref} {self._speaker(number)}{self._source(number, first)}:", self.text(number, passages)]
        return section("passages from those messages", rows)

    def names(self, names: Iterable[tuple[int, str]]) -> list[str]:
        """The index. Each name comes under its message, and an id with its line, without which it means nothing."""
        by_message: dict[int, list[str]] = defaultdict(list)
        lines = []
        for number, name in names:
            if is_id(name):
                lines.append((number, self.line_of(number, name)))
            else:
                by_message[number].append(name)
        rows = [f"m{number} {self._speaker(number)}{self._source(number)}: {line}" for number, line in sorted(lines)]
        return section("other lines in them", rows) + section("other names in them", list(self._names(by_message)))

    def line_of(self, number: int, name: str) -> str:
        """The first line with this name, or as much of a long one as stands near it."""
        text = self.history.facts[number].text
        at = max(text.find(name), 0)
        line = text.rfind("\n", 0, at) + 1, end if (end := text.find("\n", at)) >= 0 else len(text)
        start, end = max(line[0], at - _BESIDE_AN_ID), min(line[1], at + len(name) + _BESIDE_AN_ID)
        return GAP * (start > line[0]) + self._plain(number, start, end).strip() + GAP * (end < line[1])

    def _source(self, number: int, line: int | None = None) -> str:
        history = self.history
        actions = [history.asked[number]] if number in history.asked else history.actions(number)
        actions = [action for action in actions if number in history.asked or line is None or line in action.lines]
        if len(actions) == 1 and (about := ", ".join(actions[0].files[:3]) or _one_word(actions[0].tool)):
            was_refused = number not in history.asked and history.has_failed(actions[0])
            return f" ({about}; this call failed)" if was_refused else f" ({about})"
        return ""

    def _names(self, names: Mapping[int, list[str]]) -> Iterator[str]:
        few: list[int] = []
        for number in [*(number for number in self.history.numbers if names.get(number)), None]:
            many = number is None or len(names[number]) >= _NAMES_IN_A_ROW
            if few and (many or sum(len(names[n]) for n in few) >= _NAMES_IN_A_ROW):
                where = f"m{few[0]}{self._source(few[0])}" if len(few) == 1 else f"m{few[0]}-m{few[-1]}"
                yield f"{where}: " + " ".join(name for n in few for name in names[n])
                few = []
            if number is not None and many:
                yield f"m{number}{self._source(number)}: " + " ".join(names[number])
            elif number is not None:
                few.append(number)
