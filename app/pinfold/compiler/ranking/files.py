"""What the agent has been doing with the file that a message is about."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pinfold.compiler.analysis.facts import Facts
from pinfold.compiler.analysis.timeline import Timeline
from pinfold.core.context import Context

FILE_FEATURES = {
    "of_file": "Its message is about a file",
    "current": "No later read supersedes its message",
    "file_heat": "How much the agent has lately done with that file",
    "file_recent": "How lately it last did",
    "file_written": "How lately it wrote to the file",
    "just_written": "The same, fading within a few replies",
    "like_written": "How lately it wrote to a file with the same ending",
    "file_named": "How lately anyone named the file",
    "file_spoken": "How much of the file's name the agent or the user has just said, as words",
    "under_work": "As `file_recent`, for the newest read of the file only",
    "pending": "Its message is a recent read that the agent has not acted on",
    "own_work": "Its message wrote to a file, and the agent has lately done something with that file",
    "refused": "Its message tried to write to a file and failed, lately",
}

_NO_FILE = tuple(float(name == "current") for name in FILE_FEATURES)
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}")
_A_READ = 60  # tokens. A shorter result only reports on a file
_SPOKEN = 2000  # characters from a message's end
_NEVER = float("inf")


@dataclass
class _File:
    heat: float = 0
    written: float = _NEVER
    """Replies ago."""
    last_call: int = 0
    largest_later_read: float = 0


def about_files(timeline: Timeline, turns: Sequence[int]) -> list[tuple[float, ...]]:
    """The values of `FILE_FEATURES` for each message. `turns` holds how many replies ago each was."""
    context, numbers, facts = timeline.context, timeline.ordered, list(timeline.facts.values())
    asked, (files, endings) = timeline.asked, _files(facts, turns)
    newest = range(len(numbers))[-30:]
    named = {name: 1 / (1 + turns[at] / 3) for at in newest for name in facts[at].names}
    spoken = _spoken(context, {numbers[at]: turns[at] for at in newest[-12:]}, files)
    failed = {number for number, known in zip(numbers, facts, strict=True) if known.failed}
    refused = {action.number for number, action in asked.items() if number in failed and action.writes}
    rows = []
    for at, number in reversed(list(enumerate(numbers))):
        actions = [asked[number]] if number in asked else facts[at].actions
        name = max((name for action in actions for name in action.files), key=lambda n: files[n].heat, default="")
        if not name:
            rows.append(_NO_FILE)
            continue
        file, size = files[name], context.transcript[number].tokens
        current, recent = file.largest_later_read < size / 2, 1 / (1 + turns[file.last_call] / 3)
        read = number in asked and size > _A_READ
        written = 1 / (1 + file.written / 30), 1 / (1 + file.written / 2), endings.get(_ending(name), 0)
        work = recent * current * read, read * (file.last_call < at) / (1 + turns[at] / 10)
        writes = number not in asked and any(action.writes for action in actions)
        own = writes * recent, (number in refused) / (1 + turns[at] / 20)
        heat = math.log1p(file.heat)
        rows.append((1, current, heat, recent, *written, named.get(name, 0), spoken[name], *work, *own))
        file.largest_later_read = max(file.largest_later_read, size * (number in asked))
    return rows[::-1]


def _files(facts: Sequence[Facts], turns: Sequence[int]) -> tuple[dict[str, _File], dict[str, float]]:
    files: dict[str, _File] = defaultdict(_File)
    endings = {}
    for at, known in enumerate(facts):
        for action in known.actions:
            for name in action.files:
                files[name].last_call = at
                files[name].heat += 1 / (1 + turns[at] / 10)
                if action.writes:
                    files[name].written = turns[at]
                    endings[_ending(name)] = 1 / (1 + turns[at] / 5)
    return files, endings


def _ending(name: str) -> str:
    return name.rpartition(".")[2]


def _words(text: str) -> set[str]:
    return {word.lower().rstrip("s") for word in _WORD.findall(text)}


def _spoken(context: Context, ages: dict[int, int], names: Iterable[str]) -> dict[str, float]:
    heard: dict[str, float] = {}
    for number, age in ages.items():
        if context.transcript[number].role == "assistant" or number == context.request:
            heard |= dict.fromkeys(_words(context.text(number)[-_SPOKEN:]), 1 / (1 + age / 2) ** 2)
    stems = {name: _words(name.rpartition(".")[0]) for name in names}
    return {name: sum(heard.get(word, 0) for word in sorted(stem)) / max(len(stem), 1) for name, stem in stems.items()}
