"""Writes the sections of a fold. Each holds the conversation's own words, under the refs that they came from."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pinfold.compiler.analysis.facts import LINE, TRAITS, Action, Facts, Trait, answered, clip, content, facts
from pinfold.core.context import Context
from pinfold.core.markers import marker
from pinfold.core.refs import Ref, to_runs

_BRIDGE = 40  # characters of unchosen lines that cost no more than marking a gap
_NAMES_IN_A_ROW = 12  # messages with fewer share a row
_CLIP = 100
_PATH = re.compile(r"[\w-]+: \S*/\S+\.\w+")
_VIEWER = re.compile(r"^ +\d+[\t→]")  # what `cat -n` adds is no part of the file


@dataclass
class Kept:
    """What a fold has chosen, by message number."""

    steps: set[int] = field(default_factory=set)
    """Steps to tell in full."""
    lines: dict[int, set[int]] = field(default_factory=dict)
    names: dict[int, list[str]] = field(default_factory=dict)


def section(title: str, rows: Sequence[str]) -> list[str]:
    return [marker(title), *rows] if rows else []


class Notes:
    def __init__(self, context: Context, numbers: Sequence[int]) -> None:
        self.context, self.numbers = context, numbers
        self.asked = answered(context, numbers)
        self._results = {id(action): number for number, action in self.asked.items()}
        self._lines: dict[int, list[str]] = {}
        self._facts = {number: facts(context, number) for number in numbers}

    def facts(self, number: int) -> Facts:
        return self._facts[number]

    def lines(self, number: int) -> list[str]:
        if number not in self._lines:
            self._lines[number] = self.context.body(number).split("\n")
        return self._lines[number]

    def line(self, number: int, index: int) -> str:
        told = (action.arguments[index] for action in self.facts(number).actions if index in action.arguments)
        return next(told, None) or self.lines(number)[index]

    def write(self, kept: Kept) -> list[str]:
        steps: list[str] = []
        told: set[str] = set()
        for number in reversed(self.numbers):
            if number in kept.steps or number in kept.lines:
                steps[:0] = self.step(number, told, None if number in kept.steps else kept.lines[number])
        excerpts = [row for number in self.numbers for row in self._excerpt(number, kept.lines.get(number, set()))]
        return [
            *section("steps taken", steps),
            *section("names seen, by first source", list(self._names(kept.names))),
            *section("exact lines, by source", excerpts),
        ]

    def step(self, number: int, told: set[str], only: set[int] | None = None) -> list[str]:
        """A row for each action, or for those with an argument among `only`. A long path is `told` only once."""
        actions = self.facts(number).actions
        if not actions and only is None:
            opening = next(filter(str.strip, self.context.text(number).split("\n")), "")
            return [f"m{number} said: {clip(opening, _CLIP)}"] if opening else []
        rows = []
        for action in actions:
            arguments = [line for index, line in action.arguments.items() if only is None or index in only]
            if arguments or only is None:
                shown = " | ".join(line for line in arguments if line not in told)
                told.update(line for line in arguments if action.files and _PATH.fullmatch(line))
                file = f"({action.files[0]})" if action.files and action.files[0] not in shown else ""
                what = " ".join(filter(None, [f"m{number}", action.tool, file, shown]))
                rows.append(what + self._ending(action, brief=only is not None))
        return rows

    def _ending(self, action: Action, brief: bool) -> str:
        result = self._results.get(id(action))
        if result is None:
            return ""
        lines, mentions = self.lines(result), self.facts(result).mentions
        failures = mentions[mentions[:, TRAITS] & (Trait.FAILURE | Trait.NUMBERED) == Trait.FAILURE, LINE]
        if len(failures) and (len(lines) < 40 or not action.files or failures[-1] > len(lines) - 15):
            return f" → m{result}: {clip(lines[failures[-1]], _CLIP // (1 + brief))}"
        if brief:
            return ""
        said = [line for line in lines if line.strip()]
        if len(said) > 3:
            return f" → m{result}, {len(lines)} lines"
        return f" → m{result}: {clip(' '.join(map(str.strip, said)), 60) or 'no output'}"

    def source(self, number: int) -> str:
        actions = [self.asked[number]] if number in self.asked else self.facts(number).actions
        if len(actions) == 1 and (about := actions[0].files[:1] or [actions[0].tool])[0]:
            return f" ({about[0]})"
        return ""

    def _excerpt(self, number: int, chosen: set[int]) -> list[str]:
        chosen = chosen and chosen - {index for action in self.facts(number).actions for index in action.arguments}
        if not chosen:
            return []
        lines = self.lines(number)
        runs: list[tuple[int, int]] = []
        for first, last in to_runs(chosen):
            between = lines[runs[-1][1] + 1 : first][:8] if runs else None
            if between is not None and sum(len(content(line)) + 12 for line in between) <= _BRIDGE:
                first = runs.pop()[0]
            runs.append((first, last))
        source = self.source(number) or f" ({self.context.transcript[number].role})"
        rows = [f"> {Ref(number, runs[0][0] + 1, runs[-1][1] + 1)}{source}"]
        for first, last in runs:
            rows += ["…"] * (first != runs[0][0]) + [_VIEWER.sub("", line, 1) for line in lines[first : last + 1]]
        return rows

    def _names(self, names: Mapping[int, list[str]]) -> Iterator[str]:
        few: list[int] = []
        for number in [*(number for number in self.numbers if names.get(number)), None]:
            many = number is None or len(names[number]) >= _NAMES_IN_A_ROW
            if few and (many or sum(len(names[n]) for n in few) >= _NAMES_IN_A_ROW):
                where = f"m{few[0]}{self.source(few[0])}" if len(few) == 1 else f"m{few[0]}-m{few[-1]}"
                yield f"{where}: " + " ".join(name for n in few for name in names[n])
                few = []
            if number is not None and many:
                yield f"m{number}{self.source(number)}: " + " ".join(names[number])
            elif number is not None:
                few.append(number)
