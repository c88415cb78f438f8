"""Some messages in their true order: which call each result answers, and which results are out of date."""

from collections.abc import Sequence
from functools import cached_property

from pinfold.compiler.analysis.facts import Facts, facts, is_studied
from pinfold.compiler.analysis.layout import Action, is_typed
from pinfold.core.context import Context
from pinfold.core.view import Item

# Older messages are reached by recall alone, so a fold's work does not grow with the conversation.
_MOST_MESSAGES = 1200
_MOST_TOKENS = 250_000
_MOST_PER_MESSAGE = 30_000
_TOKENS_AHEAD = 8000  # after each turn: more than most turns add, and too little to hold up others


def horizon(context: Context, numbers: Sequence[int]) -> Sequence[int]:
    """The newest of these messages, as many as a fold looks at."""
    start, tokens = len(numbers), 0
    while start and len(numbers) - start < _MOST_MESSAGES and tokens < max(_MOST_TOKENS, 2 * context.budget):
        start -= 1
        tokens += min(context.transcript[numbers[start]].tokens, _MOST_PER_MESSAGE)
    return numbers[start:]


def study_ahead(context: Context) -> None:
    """Works out the facts of some of the view's messages, newest first, so that the turn that folds them need not."""
    room = _TOKENS_AHEAD if context.arrived else 0  # many conversations never have a second turn
    shown = [item.number for item in context.view if item.number is not None]
    for number in reversed(horizon(context, shown)):
        if room > 0 and not is_studied(message := context.transcript[number]):
            facts(context, number)
            room -= message.tokens


class Timeline:
    def __init__(self, context: Context, numbers: Sequence[int], staying: Sequence[Item] = ()) -> None:
        """`numbers` are the messages to choose from. `staying` is what the view will show beside the choice."""
        self.context, self.numbers, self.staying = context, numbers, staying
        self.ordered = sorted(
            {*numbers, *(item.number for item in staying if item.number is not None)}, key=context.rank
        )
        """The messages of both kinds."""
        self.facts: dict[int, Facts] = {number: facts(context, number) for number in self.ordered}
        self.possible_actions = {
            number: [action.in_message(number) for action in known.actions] for number, known in self.facts.items()
        }
        """Each message's calls, or its fenced command whether or not anything ran it."""
        self.asked = self._match_results()
        """For each result, the action that it answers."""

    def _match_results(self) -> dict[int, Action]:
        found: dict[int, Action] = {}
        waiting: list[Action] = []
        for number in self.ordered:
            message = self.context.transcript[number]
            if message.role == "assistant":
                waiting = self.possible_actions[number].copy()
            elif waiting and is_typed(message):
                waiting = [action for action in waiting if action.tool]  # a fenced command that nobody ran
            elif action := next((action for action in waiting if action.call_id == message.call_id), None):
                waiting.remove(action)
                found[number] = action
        return found

    @cached_property
    def superseded(self) -> dict[int, int]:
        """For each result that a later one repeats, or whose read of a file was made again, that later one."""
        found: dict[int, int] = {}
        newest: dict[object, int] = {}
        for number, action in reversed(self.asked.items()):
            message = self.context.transcript[number]
            read = (action.tool, *action.arguments.values()) if action.files and not action.writes else number
            later = newest.get(message.text, newest.get(read))
            # A much shorter answer to the same call is an error, or says that nothing has changed.
            if later is not None and self.context.transcript[later].tokens * 2 >= message.tokens:
                found[number] = later
            else:
                newest |= {message.text: number, read: number}
        return found
