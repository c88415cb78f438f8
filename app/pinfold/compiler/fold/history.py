"""The messages that a fold takes, and how they relate: which call a result answers, and how long ago each was."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, takewhile

from pinfold.compiler.analysis.facts import BAD_EXIT
from pinfold.compiler.analysis.passages import Action, ActionKey, is_typed, paths
from pinfold.compiler.analysis.timeline import Timeline, TodoList, TodoStep, follow
from pinfold.compiler.line_choice import shape
from pinfold.core.context import Context
from pinfold.core.user_text import is_nudge
from pinfold.core.view import Item

_FEW_USES = 3
_REPORT_CHARACTERS = 600
_WROTE = re.compile(r"(?i)success|updated|created|written|wrote|edited|applied|replaced|saved|\A\W*(?:ok|done)\W*\Z")
_APPROVAL = re.compile(r"\buser (?:has )?(?:approved|accepted|agreed)|\b(?:approved|accepted) by the user", re.I)
_NOT_DONE = re.compile(r"(?i)[^\n]{0,120}\b(?:not|nothing)\b(?![./_-]\w)")
_ANNOUNCES_CONTENT = re.compile(r"(?i)\W*(?:output|stdout|content|result)s?\W*")
_USUAL_OPENING = 0.6
"""A line that this share of a tool's results open with is its envelope, such as a time taken."""


class FoldedHistory(Timeline):
    def __init__(
        self, context: Context, numbers: Sequence[int], staying: Sequence[Item], folded: Sequence[int] = ()
    ) -> None:
        """`folded` are all the messages that the fold stands for, where `numbers` are only those that it reads."""
        super().__init__(context, numbers, staying)
        self.folded = folded or numbers
        self.following = dict(pairwise(self.ordered))
        self.previous = {later: earlier for earlier, later in self.following.items()}
        self._results = {action.key: number for number, action in self.asked.items()}

    def actions(self, number: int) -> list[Action]:
        """A message's calls. A fenced block counts as one only if a harness answered it."""
        return [action for action in self.possible_actions[number] if action.tool or action.key in self._results]

    def own_arguments(self, action: Action) -> list[str]:
        """The arguments that set a call apart, unlike a working directory that most calls share."""
        lines = list(action.arguments.values())
        return lines[:1] + [line for line in lines[1:] if self._argument_uses[line] <= _FEW_USES]

    def is_newest(self, action: Action) -> bool:
        """Whether no later call was the same."""
        return self._newest[action.key] is action

    def is_repeated(self, action: Action | None) -> bool:
        """Whether a later call was the same, and so was its result."""
        if action is None or action.writes or self.is_newest(action):
            return False
        results = self.result_of(action), self.result_of(self._newest[action.key])
        texts = [
            None if number is None else self.facts[number].text[self.content_start(number) :] for number in results
        ]
        return texts[0] == texts[1]

    @cached_property
    def later_alike(self) -> dict[ActionKey, int]:
        """For each action, how many later calls differ from it in their numbers alone, or write to the same file."""
        seen: Counter[str] = Counter()
        found = {}
        for _, action in reversed(self._all_actions):
            about = action.files if action.writes and action.files else action.arguments.values()
            form = shape(" ".join([action.tool, *about]))
            found[action.key] = seen[form] if action.files or not action.writes else 0
            seen[form] += 1
        return found

    @cached_property
    def _all_actions(self) -> list[tuple[int, Action]]:
        return [(number, action) for number in self.ordered for action in self.possible_actions[number]]

    @cached_property
    def _argument_uses(self) -> Counter[str]:
        return Counter(line for _, action in self._all_actions for line in action.arguments.values())

    @cached_property
    def _newest(self) -> dict[ActionKey, Action]:
        """For each action, the last one that was the same."""
        last: dict[tuple[str, ...], Action] = {}
        return {
            action.key: last.setdefault((action.tool, *action.arguments.values()), action)
            for _, action in reversed(self._all_actions)
        }

    def result_of(self, action: Action) -> int | None:
        return self._results.get(action.key)

    def role(self, number: int) -> str:
        return self.context.transcript[number].role

    @cached_property
    def typed(self) -> set[int]:
        """What users typed, as opposed to what a harness sent in their role."""
        return {number for number in self.ordered if is_typed(self.context.transcript[number])}

    @cached_property
    def requests(self) -> list[int]:
        """The typed messages that say something, oldest first."""
        return list(filter(self.is_request, self.ordered))

    def is_request(self, number: int) -> bool:
        return number in self.typed and not is_nudge(self.context.transcript[number].text)

    @cached_property
    def requests_since(self) -> dict[int, int]:
        """For each message, how many requests came after it."""
        return self._counted_after(set(self.requests))

    @cached_property
    def replies_since(self) -> dict[int, int]:
        return self._counted_after({number for number in self.ordered if self.role(number) == "assistant"})

    def _counted_after(self, counted: set[int]) -> dict[int, int]:
        after, total = {}, 0
        for number in reversed(self.ordered):
            after[number] = total
            total += number in counted
        return after

    @cached_property
    def todos(self) -> TodoList:
        transcript, steps = self.context.transcript, []
        for number in self.ordered:
            for call, action in zip(transcript[number].calls, self.possible_actions[number], strict=False):
                result = self.result_of(action)
                steps.append(TodoStep(number, action.key, call, "" if result is None else transcript[result].text))
        return follow(steps)

    def writes_todos(self, action: Action | None) -> bool:
        return action is not None and action.key in self.todos.writers

    @cached_property
    def written_files(self) -> dict[str, int]:
        """The files that folded calls wrote to with no sign of failure, each with the last message that did."""
        found: dict[str, int] = {}
        folded = set(self.numbers)
        for number, action in self._all_actions:
            result = self.result_of(action)
            if number not in folded or result is None or not action.writes or self.writes_todos(action):
                continue
            report = self.facts[result].text[:_REPORT_CHARACTERS]
            if _WROTE.search(report) and not self.facts[result].failed and not _NOT_DONE.match(report):
                named = (
                    path for path in paths("\n".join(action.arguments.values())) if path.endswith(action.files[:1])
                )
                found |= dict.fromkeys(paths("\n".join(action.patched)) or named, number)
        return found

    def is_approval(self, result: int | None) -> bool:
        """Whether a result reports that the user agreed to what its call proposed."""
        return result in self.asked and bool(_APPROVAL.search(self.facts[result].text, 0, 200))

    def has_failed(self, action: Action) -> bool:
        result = self.result_of(action)
        return result is not None and self.facts[result].failed

    @cached_property
    def envelopes(self) -> dict[int, int]:
        """For each result, how many of its first lines are what its tool always writes."""
        openings: dict[str, dict[int, tuple[str, ...]]] = defaultdict(dict)
        for number, action in self.asked.items():
            openings[action.tool][number] = self.facts[number].opening
        found = {}
        for results in openings.values():
            seen = Counter(pair for shapes in results.values() for pair in enumerate(shapes))
            usual = {pair for pair, times in seen.items() if times >= max(3, _USUAL_OPENING * len(results))}
            for number, shapes in results.items() if usual else ():
                # Records also differ only in their figures, so an envelope must end by announcing its content.
                same = takewhile(usual.__contains__, enumerate(shapes))
                found[number] = max((at + 1 for at, form in same if _ANNOUNCES_CONTENT.fullmatch(form)), default=0)
        return found

    def _envelope(self, number: int) -> list[str]:
        lines = self.envelopes.get(number)
        return self.facts[number].text[:_REPORT_CHARACTERS].split("\n")[:lines] if lines else []

    def bad_exit(self, number: int) -> str:
        """The line of a result's envelope that reports a failure, if any."""
        return next(filter(BAD_EXIT.search, self._envelope(number)), "")

    def content_start(self, number: int) -> int:
        """Where a result's text starts, past its envelope."""
        return self._content_starts.get(number, 0)

    @cached_property
    def _content_starts(self) -> dict[int, int]:
        return {number: sum(len(line) + 1 for line in self._envelope(number)) for number in self.envelopes}
