"""The lines and names that a fold could keep, and the features by which they are ranked."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from pinfold.compiler.analysis.facts import CHARACTERS, KEY, LINE, NAME, TRAITS, Facts, Ints, Trait, keys
from pinfold.compiler.analysis.passages import AGENT
from pinfold.compiler.analysis.timeline import Timeline
from pinfold.core.context import Context
from pinfold.core.view import Item

# ----------------------------------------------------------------------------------------------------------------------
# What the agent has been doing with the file that a message is about.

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
_NEVER_TOUCHED = float("inf")


@dataclass
class _File:
    heat: float = 0
    written: float = _NEVER_TOUCHED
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
        turn = recent * current * read, read * (file.last_call < at) / (1 + turns[at] / 10)
        writes = number not in asked and any(action.writes for action in actions)
        own = writes * recent, (number in refused) / (1 + turns[at] / 20)
        heat = math.log1p(file.heat)
        rows.append((1, current, heat, recent, *written, named.get(name, 0), spoken[name], *turn, *own))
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


# ----------------------------------------------------------------------------------------------------------------------
# The features by which a strategy ranks lines and names. Stored weights rely on each keeping its meaning.

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Features = dict[str, Floats]

FEATURES = {
    "age": "Text since it last appeared, in budgets, as a log",
    "first_age": "The same since it first appeared",
    "used_age": "The same since the agent last used it",
    "habit": "The same between the agent's first and last use",
    "turns": "Replies since it last appeared, as a log",
    "used": "The agent has used it",
    "uses": "In how many messages, as a log",
    "heat": "The same, with older uses counting for less",
    "showings": "In how many results it stood, as a log",
    "glare": "The same, with older results counting for less",
    "last_used": "Its last mention is the agent's",
    "gone": "Its last mention is in text that an edit replaced",
    **{str(trait.name).lower(): "One of its mentions has this `Trait`" for trait in Trait},
    "line_heat": "The heat of the rare names on its line",
    "near_heat": "The same for the lines around it",
    "message_heat": "The same for its message",
    "line_echo": "How lately a rare name on its line came up again",
    "echo": "How lately its message's names came up again",
    "uptake": "The share of its message's names that the agent went on to use",
    "near_quote": "How many lines around it the agent has lately quoted",
    "after_quote": "How closely it follows such a line",
    "quoted": "How lately the agent quoted any line of its message",
    "comeback": "How often this agent has come back to older text of its kind",
    "terse": "Its message is short",
    **FILE_FEATURES,
    "shown": "The share of its message's lines and names that the view shows",
    "near_shown": "The same for the lines around it",
    "missing": "The characters of its message's lines that the view lacks, as a log",
    "gap": "The same between the nearest lines that it shows",
    "full": "How full the view is",
    "name": "It is a name, not a line",
    "length": "Its characters, as a log",
    "line_number": "How far down its message it stands, as a log",
    "editing": "How many of the agent's newest calls were edits",
    "scale": "The size of the budget",
}

_WARMTH = ("line_heat", "near_heat", "message_heat")
_QUOTES = ("near_quote", "after_quote", "quoted")
_GAPS = ("shown", "near_shown", "missing", "gap")
_NEVER = 8.0  # the age of what has not happened
_KINDS = (Trait.SAID, Trait.REPLACED, Trait.ARGUMENT, Trait.WRITTEN, Trait.TYPED)


def scale(context: Context) -> float:
    """The log of the budget: -1 for a small one and 1 for a large one."""
    return float(np.clip(np.log(max(context.budget, 1) / 12_000), -1, 1))


class Mentions:
    """Every mention of a line or name in some messages. Those of the same line or name form a group."""

    def __init__(self, timeline: Timeline) -> None:
        context, numbers = timeline.context, timeline.ordered
        self.timeline, self.context, self.numbers = timeline, context, numbers
        self.facts = list(timeline.facts.values())
        self.rows = np.concatenate([known.mentions for known in self.facts])
        self.position = np.repeat(np.arange(len(numbers)), [len(known.mentions) for known in self.facts])
        self.keys, self.group = np.unique(self.rows[:, KEY], return_inverse=True)
        self.groups = len(self.keys)
        self.is_name = self.rows[:, NAME] >= 0
        # By message: its size, and the budgets and the replies that have passed since.
        self.sizes = np.array([context.transcript[number].tokens for number in numbers], np.float64)
        capped = np.minimum(self.sizes, context.budget / 2)
        self.elapsed = (capped.sum() - np.cumsum(capped)) / max(context.budget, 1)
        self.turns = np.cumsum([context.transcript[n].role == "assistant" for n in reversed(numbers)])[::-1]

    def places(self, offered: Mask) -> Ints:
        """One mention for each group: a line's last and a name's first."""
        at = np.flatnonzero(offered)
        first, last = np.full(self.groups, len(offered)), np.full(self.groups, -1)
        np.minimum.at(first, self.group[at], at)
        np.maximum.at(last, self.group[at], at)
        first, last = first[last >= 0], last[last >= 0]
        return np.sort(np.where(self.is_name[last], first, last))

    def features(self, places: Ints, shown: Mask, wanted: Set[str]) -> Features:
        """At least those `wanted`. A group takes its best line or message, but the gaps are those at its place."""
        own = self._own()
        by_mention = self._echoes(own) | self._sources()
        if not wanted.isdisjoint(_QUOTES):
            by_mention |= self._quotes()
        if not wanted.isdisjoint(_WARMTH):
            by_mention |= self._warmth(own)
        if "comeback" in wanted:
            by_mention["comeback"] = self._comebacks(by_mention["of_file"])
        by_group = own | {name: self._most(values) for name, values in by_mention.items() if name in wanted}
        groups = self.group[places]
        found = {name: values[groups].astype(np.float64) for name, values in by_group.items() if name in wanted}
        if not wanted.isdisjoint(_GAPS):
            found |= {name: values[places] for name, values in self._gaps(shown).items()}
        return found | self._looks(places)

    def _has(self, trait: Trait) -> Mask:
        return np.asarray(self.rows[:, TRAITS] & trait.value != 0)

    def _most(self, values: Floats | Ints, where: Mask | slice = slice(None), least: float = 0) -> Floats:
        most = np.full(self.groups, float(least))
        np.maximum.at(most, self.group[where], values[where].astype(np.float64))
        return most

    def _count(self, where: Mask) -> tuple[Floats, Floats]:
        """In how many messages each group stands, plainly and with older ones counting for less."""
        pairs = np.sort(self.group[where] * len(self.numbers) + self.position[where])  # quicker than `np.unique`
        groups, positions = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], len(self.numbers))
        fading = 1 / (1 + self.turns[positions] / 10)
        return np.log1p(np.bincount(groups, None, self.groups)), np.log1p(np.bincount(groups, fading, self.groups))

    def _own(self) -> Features:
        age = np.minimum(np.log1p(8 * self.elapsed), _NEVER)[self.position]
        agent, order = self._has(AGENT), np.arange(len(age))
        uses, heat = self._count(agent)
        showings, glare = self._count(self._has(Trait.RESULT))
        traits = np.zeros(self.groups, np.int64)
        np.bitwise_or.at(traits, self.group, self.rows[:, TRAITS])
        used_age, last = -self._most(-age, agent, -_NEVER), self._most(order)
        return {
            "age": -self._most(-age, least=-_NEVER),
            "first_age": self._most(age),
            "used_age": used_age,
            "habit": self._most(age, agent) - used_age * np.sign(uses),
            "turns": -self._most(-np.log1p(self.turns)[self.position], least=-_NEVER),
            "used": np.sign(uses),
            "uses": uses,
            "heat": heat,
            "showings": showings,
            "glare": glare,
            "last_used": self._most(order, agent, -1) == last,
            "gone": self._most(order, self._has(Trait.REPLACED), -1) == last,
        } | {str(trait.name).lower(): traits & trait.value != 0 for trait in Trait}

    def _line(self) -> Ints:
        """A number for each line, the same for all its mentions."""
        return np.cumsum((np.diff(self.position, prepend=0) != 0) | (np.diff(self.rows[:, LINE], prepend=0) != 0))

    def _near(self, values: Floats, reach: int) -> Floats:
        """Sums over the neighbouring mentions in the same message."""
        running, at = np.concatenate([[0], np.cumsum(values)]), np.arange(len(values))
        bounds = np.searchsorted(self.position, np.arange(len(self.numbers) + 1))
        begins, ends = bounds[self.position], bounds[self.position + 1]
        return np.asarray(running[np.minimum(at + reach, ends)] - running[np.maximum(at - reach, begins)])

    def _mean(self, values: Floats | Mask) -> Floats:
        """Over the names of the same message, shrunk where it has few."""
        total = np.bincount(self.position, values * self.is_name, len(self.numbers))
        return np.asarray((total / (np.bincount(self.position, self.is_name, len(self.numbers)) + 4))[self.position])

    def _warmth(self, own: Features) -> Features:
        warmth, line = (own["heat"] / (1 + own["showings"]))[self.group] * self.is_name, self._line()
        return {
            "line_heat": np.log1p(np.bincount(line, warmth)[line] - warmth),
            "near_heat": np.log1p(np.maximum(self._near(warmth, 12) - warmth, 0)),
            "message_heat": self._mean(warmth),
        }

    @cached_property
    def _last_use(self) -> Ints:
        """For each mention, the position of the agent's last use of it, or -1."""
        return self._most(self.position, self._has(AGENT), -1)[self.group].astype(np.int64)

    def _echoes(self, own: Features) -> Features:
        last_seen = self._most(self.position)[self.group].astype(np.int64)
        fresh = (last_seen > self.position) / (1 + 8 * self.elapsed[last_seen])
        line, liveliest = self._line(), np.zeros(len(fresh) + 1)
        np.maximum.at(liveliest, line, fresh * self.is_name / (1 + own["showings"] + own["uses"])[self.group])
        return {
            "line_echo": liveliest[line],
            "echo": self._mean(fresh),
            "uptake": self._mean(self._last_use > self.position),
        }

    def _quotes(self) -> Features:
        line, last_use = self._line(), self._last_use
        quoted = ~self.is_name * (last_use > self.position) / (1 + self.turns[last_use] / 5)
        before, most_quoted = np.maximum.accumulate(np.arange(len(line)) * (quoted > 0)), np.zeros(len(self.numbers))
        np.maximum.at(most_quoted, self.position, quoted)
        return {
            "near_quote": np.log1p(self._near(quoted, 30)),
            "after_quote": (self.position[before] == self.position) * quoted[before] / (1 + (line - line[before]) / 15),
            "quoted": most_quoted[self.position],
        }

    def _comebacks(self, of_file: Floats) -> Floats:
        kind = np.select([*map(self._has, _KINDS), of_file > 0], range(len(_KINDS) + 1), len(_KINDS) + 1)
        kind = 2 * kind + self.is_name
        order = np.argsort(self.group, kind="stable")
        earlier, later = order[:-1], order[1:]
        waited = self.turns[self.position[earlier]] - self.turns[self.position[later]] > 2
        back = (self.group[earlier] == self.group[later]) & waited & self._has(AGENT)[later]
        seen = np.bincount(kind)
        return np.asarray(((np.bincount(kind[earlier], back, len(seen)) + 1) / (seen + 40))[kind])

    def _sources(self) -> Features:
        rows = np.array(about_files(self.timeline, self.turns.tolist()), np.float64)
        columns = dict(zip(FILE_FEATURES, rows.T, strict=True)) | {"terse": 1 / np.log2(2 + self.sizes / 50)}
        return {name: values[self.position] for name, values in columns.items()}

    def _gaps(self, shown: Mask) -> Features:
        lines = (~self.is_name).astype(np.float64)
        lacking = lines * ~shown * self.rows[:, CHARACTERS]
        gap = np.cumsum((shown & ~self.is_name) | (np.diff(self.position, prepend=0) != 0))
        return {
            "shown": np.bincount(self.position, shown)[self.position] / np.bincount(self.position)[self.position],
            "near_shown": self._near(lines * shown, 16) / (self._near(lines, 16) + 1),
            "missing": np.log1p(np.bincount(self.position, lacking))[self.position],
            "gap": np.log1p(np.bincount(gap, lacking))[gap],
        }

    def _looks(self, places: Ints) -> Features:
        rows = self.rows[places]
        edits = [action.writes for known in self.facts[-12:] for action in known.actions]
        return {
            "name": self.is_name[places].astype(np.float64),
            "length": np.log(rows[:, CHARACTERS]),
            "line_number": np.log1p(rows[:, LINE]),
            "editing": np.full(len(rows), sum(edits) / (len(edits) + 1)),
            "full": np.full(len(rows), min(self.context.size / max(self.context.budget, 1), 1)),
            "scale": np.full(len(rows), scale(self.context)),
        }


# ----------------------------------------------------------------------------------------------------------------------
# The lines and names that a fold could keep.

_LINE_TOKENS = 5  # its indentation, its end and its share of the marks around it


@dataclass(frozen=True)
class Candidates:
    """Arrays with a row for each distinct line and name. A line is placed where it last stood, a name where first."""

    numbers: Ints
    mentions: Ints
    """Rows of `Facts.mentions`."""
    tokens: Floats
    features: Features

    def __len__(self) -> int:
        return len(self.numbers)

    def only(self, rows: Ints) -> "Candidates":
        features = {name: values[rows] for name, values in self.features.items()}
        return Candidates(self.numbers[rows], self.mentions[rows], self.tokens[rows], features)


def candidates(timeline: Timeline, features: Set[str]) -> Candidates:
    """The lines and names in the messages to choose from, less those that the view will show anyway."""
    table = Mentions(timeline)
    in_view = np.concatenate([np.zeros(0, np.int64), *(_shown(timeline, item) for item in timeline.staying)])
    shown = np.isin(table.keys, in_view)[table.group]
    stale = np.isin(table.numbers, list(timeline.superseded))[table.position] & ~table.is_name
    places = table.places(np.isin(table.numbers, timeline.numbers)[table.position] & ~shown & ~stale)
    numbers, rows = np.array(table.numbers)[table.position[places]], table.rows[places]
    density = np.array([known.density for known in table.facts])[table.position[places]]
    tokens = np.where(rows[:, NAME] >= 0, 1 + rows[:, CHARACTERS] / 4.2, _LINE_TOKENS + rows[:, CHARACTERS] * density)
    return Candidates(numbers, rows, tokens, table.features(places, shown, features))


def _shown(timeline: Timeline, item: Item) -> Ints:
    if item.text is None and item.number is not None:
        return timeline.facts[item.number].mentions[:, KEY]
    return _keys(item.text or "")


@cached(LRUCache(2**24, getsizeof=lambda found: found.nbytes + 200), key=hash, lock=Lock())
def _keys(text: str) -> Ints:
    """A block stands for many turns. The cache holds hashes only, so it has nothing to erase."""
    return np.array(keys(text), np.int64)
