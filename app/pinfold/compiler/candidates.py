"""The lines and names that a fold could keep, each with the features by which a strategy ranks it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfold.compiler.facts import AGENT, CHARACTERS, KEY, LINE, NAME, TRAITS, Action, Facts, Ints, Trait, facts, keys
from pinfold.core.context import Context

Floats = NDArray[np.float64]
Features = dict[str, Floats]

# Older messages are reached by recall alone, so a fold's work does not grow with the conversation.
_MOST_MESSAGES = 1200
_MOST_TOKENS = 250_000
_MOST_PER_MESSAGE = 30_000
_NUMERIC = re.compile(r"^\d|\d\d|\d[a-z]+\d")  # hashes, ids and counts
_LINE_TOKENS = 5  # its indentation, its end and its share of the marks around it
_NEVER = 8.0  # the age of what has not happened


FEATURES = (
    "age",
    "first_age",
    "turns",
    "used",
    "used_age",
    "uses",
    "habit",
    "heat",
    "gone",
    "last_used",
    "showings",
    "glare",
    "typed",
    "result",
    "said",
    "written",
    "argument",
    "opening",
    "replaced",
    "call",
    "thought",
    "definition",
    "failure",
    "numbered",
    "comment",
    "import",
    "path",
    "line_echo",
    "near_quote",
    "line_heat",
    "near_heat",
    "message_heat",
    "uptake",
    "echo",
    "file_heat",
    "file_written",
    "current",
    "of_file",
    "terse",
    "file_recent",
    "under_work",
    "file_named",
    "pending",
    "name",
    "line_number",
    "length",
    "dotted",
    "numeric",
    "capital",
    "scale",
)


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


def answered(context: Context, numbers: Sequence[int]) -> dict[int, Action]:
    """For each result among these messages, the action that it answers."""
    found: dict[int, Action] = {}
    waiting: list[Action] = []
    for number in numbers:
        message = context.transcript[number]
        if message.role == "assistant":
            waiting = list(facts(context, number).actions)
        elif action := next((action for action in waiting if action.call_id == message.call_id), None):
            waiting.remove(action)
            found[number] = action
    return found


def scale(context: Context) -> float:
    """The log of the budget: -1 for a small one and 1 for a large one."""
    return float(np.clip(np.log(max(context.budget, 1) / 12_000), -1, 1))


def horizon(context: Context, numbers: Sequence[int]) -> Sequence[int]:
    """The newest of these messages, as many as a fold looks at."""
    start, tokens = len(numbers), 0
    while start and len(numbers) - start < _MOST_MESSAGES and tokens < max(_MOST_TOKENS, 2 * context.budget):
        start -= 1
        tokens += min(context.transcript[numbers[start]].tokens, _MOST_PER_MESSAGE)
    return numbers[start:]


def candidates(context: Context, numbers: Sequence[int]) -> Candidates:
    """What these messages hold that the rest of the view does not show."""
    taken = set(numbers)
    rest = [item for item in context.view if not taken.issuperset(item.numbers[:1] or [-1])]
    standing = [item.number for item in rest if item.number is not None]
    studied = sorted(
        {*horizon(context, [n for item in context.view for n in item.numbers]), *standing}, key=context.rank
    )
    table = _Mentions(context, studied)
    shown = [
        facts(context, item.number).mentions[:, KEY] for item in rest if item.text is None and item.number is not None
    ]
    shown += [np.array(keys(item.text), np.int64) for item in rest if item.text]
    offered = np.isin(table.numbers, list(taken))[table.position]
    offered &= ~np.isin(table.rows[:, KEY], np.concatenate([np.zeros(0, np.int64), *shown]))
    places = table.places(offered)
    rows = table.rows[places]
    density = np.array([known.density for known in table.facts])[table.position[places]]
    tokens = np.where(rows[:, NAME] >= 0, 1 + rows[:, CHARACTERS] / 4.2, _LINE_TOKENS + rows[:, CHARACTERS] * density)
    return Candidates(table.numbers[table.position[places]], rows, tokens, table.features(places))


class _Mentions:
    """Every mention of a line or name in some messages. Ages are in budgets, so they mean the same at any window."""

    def __init__(self, context: Context, numbers: list[int]) -> None:
        self.context = context
        self.numbers = np.array(numbers, np.int64)
        self.facts: list[Facts] = [facts(context, number) for number in numbers]
        self.rows = np.concatenate([known.mentions for known in self.facts])
        self.position = np.repeat(np.arange(len(numbers)), [len(known.mentions) for known in self.facts])
        distinct, self.group = np.unique(self.rows[:, KEY], return_inverse=True)
        self.groups = len(distinct)
        self.is_name = self.rows[:, NAME] >= 0
        self.sizes = np.array([context.transcript[number].tokens for number in numbers], np.float64)
        capped = np.minimum(self.sizes, context.budget / 2)
        self.elapsed = (capped.sum() - np.cumsum(capped)) / max(context.budget, 1)
        self.turns = np.cumsum([context.transcript[n].role == "assistant" for n in reversed(numbers)])[::-1]

    def places(self, offered: NDArray[np.bool_]) -> Ints:
        at = np.flatnonzero(offered)
        first, last = np.full(self.groups, len(offered)), np.full(self.groups, -1)
        np.minimum.at(first, self.group[at], at)
        np.maximum.at(last, self.group[at], at)
        first, last = first[last >= 0], last[last >= 0]
        return np.sort(np.where(self.is_name[last], first, last))

    def _has(self, trait: Trait) -> NDArray[np.bool_]:
        return np.asarray(self.rows[:, TRAITS] & trait.value != 0)

    def _most(self, values: Floats, where: NDArray[np.bool_] | slice = slice(None), least: float = 0) -> Floats:
        most = np.full(self.groups, float(least))
        np.maximum.at(most, self.group[where], values[where])
        return most

    def _spread(self, where: NDArray[np.bool_]) -> tuple[Ints, Ints]:
        """The distinct pairs of group and message position."""
        pairs = np.unique(self.group[where] * len(self.numbers) + self.position[where])
        return pairs // len(self.numbers), pairs % len(self.numbers)

    def _sum(self, groups: Ints, weights: Floats | None = None) -> Floats:
        return np.bincount(groups, weights, self.groups).astype(np.float64)

    def features(self, places: Ints) -> Features:
        own = self._own()
        around = self._around(own) | self._sources()
        by_group = own | {name: self._most(values) for name, values in around.items()}
        features = {name: values[self.group[places]].astype(np.float64) for name, values in by_group.items()}
        return features | self._looks(places)

    def _own(self) -> Features:
        """How lately and how often each was used by the agent, shown by a tool or typed by the user."""
        age = np.minimum(np.log1p(8 * self.elapsed), _NEVER)[self.position]
        agent = self._has(AGENT)
        order = np.arange(len(age), dtype=np.float64)
        users, used_in = self._spread(agent)
        shown, shown_in = self._spread(self._has(Trait.RESULT))
        return {
            "age": -self._most(-age, least=-_NEVER),
            "first_age": self._most(age),
            "turns": -self._most(-np.log1p(self.turns)[self.position], least=-_NEVER),
            "used": np.sign(self._sum(users)),
            "used_age": -self._most(-age, agent, -_NEVER),
            "uses": np.log1p(self._sum(users)),
            "habit": self._most(age, agent) + self._most(-age, agent, -_NEVER) * np.sign(self._sum(users)),
            "heat": np.log1p(self._sum(users, 1 / (1 + self.turns[used_in] / 10))),
            "gone": self._most(order, self._has(Trait.REPLACED), -1) == self._most(order),
            "last_used": self._most(order, agent, -1) == self._most(order),
            "showings": np.log1p(self._sum(shown)),
            "glare": np.log1p(self._sum(shown, 1 / (1 + self.turns[shown_in] / 10))),
        } | {str(trait.name).lower(): np.sign(self._sum(self.group[self._has(trait)])) for trait in Trait}

    def _around(self, own: Features) -> Features:
        """For each mention, how much the agent is using the names on its line, near it and in its message."""
        warmth = (own["heat"] / (1 + own["showings"]))[self.group] * self.is_name
        line = np.cumsum((np.diff(self.position, prepend=0) != 0) | (np.diff(self.rows[:, LINE], prepend=0) != 0))
        on_line = np.bincount(line, warmth)[line] - warmth
        running = np.concatenate([[0], np.cumsum(warmth)])
        at = np.arange(len(warmth))
        begins, ends = (
            np.searchsorted(self.position, self.position),
            np.searchsorted(self.position, self.position, "right"),
        )
        near = running[np.minimum(at + 12, ends)] - running[np.maximum(at - 12, begins)]
        names = np.bincount(self.position, self.is_name, len(self.numbers)) + 4
        last_use = self._most(self.position.astype(np.float64), self._has(AGENT), -1)[self.group]
        last_seen = self._most(self.position.astype(np.float64))[self.group]

        def share(values: Floats | NDArray[np.bool_]) -> Floats:
            return np.asarray((np.bincount(self.position, values * self.is_name, len(names)) / names)[self.position])

        fresh = 1 / (1 + 8 * self.elapsed[last_seen.astype(np.int64)]) * (last_seen > self.position)
        rarity = 1 / (1 + own["showings"] + own["uses"])[self.group]
        lively = fresh * rarity * self.is_name
        liveliest = np.zeros(line.max(initial=0) + 1)
        np.maximum.at(liveliest, line, lively)
        quoted = np.concatenate(
            [
                [0],
                np.cumsum(~self.is_name * (last_use > self.position) / (1 + self.turns[last_use.astype(np.int64)] / 5)),
            ]
        )
        return {
            "line_echo": liveliest[line],
            "near_quote": np.log1p(quoted[np.minimum(at + 30, ends)] - quoted[np.maximum(at - 30, begins)]),
            "line_heat": np.log1p(on_line),
            "near_heat": np.log1p(np.maximum(near - warmth, 0)),
            "message_heat": share(warmth),
            "uptake": share(last_use > self.position),
            "echo": share(fresh),
        }

    def _sources(self) -> Features:
        """For each mention, how much the agent is working on the file that its message is about."""
        numbers: list[int] = self.numbers.tolist()
        asked = answered(self.context, numbers)
        touched: dict[str, float] = {}
        written: dict[str, float] = {}
        reread: dict[str, float] = {}
        rows = np.zeros((len(numbers), 9))
        about = []
        last: dict[str, int] = {}
        named = {
            name: 1 / (1 + self.turns[at] / 3)
            for at in range(max(len(numbers) - 30, 0), len(numbers))
            for name in self.facts[at].names
        }
        for at, (number, known) in enumerate(zip(numbers, self.facts, strict=True)):
            about.append(asked[number].files if number in asked else [f for a in known.actions for f in a.files])
            for action in known.actions:
                for file in action.files:
                    last[file] = at
                    touched[file] = touched.get(file, 0) + 1 / (1 + self.turns[at] / 10)
                    written[file] = 1 / (1 + self.turns[at] / 30) if action.writes else written.get(file, 0)
        for at in reversed(range(len(numbers))):
            if not about[at]:
                rows[at, 2] = 1
                continue
            file = max(about[at], key=lambda file: touched.get(file, 0))
            current = reread.get(file, 0) < self.sizes[at] / 2
            rows[at] = np.log1p(touched.get(file, 0)), written.get(file, 0), current, 1, 0, 0, 0, 0, 0
            recent = 1 / (1 + self.turns[last[file]] / 3)
            rows[at, 8] = (numbers[at] in asked) * (self.sizes[at] > 60) * (last[file] < at) / (1 + self.turns[at] / 10)
            rows[at, 5:8] = (
                recent,
                recent * current * (numbers[at] in asked) * (self.sizes[at] > 60),
                named.get(file, 0),
            )
            if numbers[at] in asked:
                reread[file] = max(reread.get(file, 0), self.sizes[at])
        rows[:, 4] = 1 / np.log2(2 + self.sizes / 50)
        labels = (
            "file_heat",
            "file_written",
            "current",
            "of_file",
            "terse",
            "file_recent",
            "under_work",
            "file_named",
            "pending",
        )
        return {label: rows[self.position, column] for column, label in enumerate(labels)}

    def _looks(self, places: Ints) -> Features:
        rows, is_name = self.rows[places], self.is_name[places]
        texts = [
            self.facts[at].names[index] if index >= 0 else ""
            for at, index in zip(self.position[places].tolist(), rows[:, NAME].tolist(), strict=True)
        ]
        return {
            "name": is_name.astype(np.float64),
            "scale": np.full(len(rows), scale(self.context)),
            "line_number": np.log1p(rows[:, LINE]),
            "length": np.log(rows[:, CHARACTERS]),
            "dotted": np.array(["." in text for text in texts], np.float64),
            "numeric": np.array([bool(_NUMERIC.search(text)) for text in texts], np.float64),
            "capital": np.array([text[:1].isupper() for text in texts], np.float64),
        }
