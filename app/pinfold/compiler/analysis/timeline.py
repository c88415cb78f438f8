"""The course of the work: which call each result answers, and the to-do list that the agent keeps."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pinfold.compiler.analysis.facts import Facts, facts, is_studied
from pinfold.compiler.analysis.passages import Action, is_typed
from pinfold.core.context import Context
from pinfold.core.message import MAX_PARSED_ARGUMENTS, Call, clean, quote
from pinfold.core.view import Item

# ----------------------------------------------------------------------------------------------------------------------
# Some messages in their true order: which call each result answers, and which results are out of date.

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


# ----------------------------------------------------------------------------------------------------------------------
# Follows the to-do list that an agent keeps through its calls. Lists are told by their shape, not by a tool's name.

_TEXT_KEYS = ("content", "step", "subject", "title", "task", "text", "description", "name")
_OPEN = re.compile(r"pending|open|to[-_ ]?do|not[-_ ]?started|in[-_ ]?progress|active|blocked", re.I)
_CLOSED = re.compile(r"completed?|done|finished|cancell?ed|skipped|deleted|closed", re.I)
_HAS_STATUS = re.compile(r'"(?:status|state|done|completed)\\?"|\[[ xX]\] ')
_CHECKBOX = re.compile(r"\s*(?:[-*] |\d+\. )?\[([ xX-])\] (.+)")
_BOXES = {" ": "pending", "-": "in_progress", "x": "completed"}
_MOST_CHARACTERS = 300  # of an item
_LOOKED_BACK = 200  # calls


class Todo(NamedTuple):
    text: str
    status: str

    @property
    def is_closed(self) -> bool:
        return bool(_CLOSED.fullmatch(self.status))


class TodoStep(NamedTuple):
    """A call that may have to do with a list."""

    number: int
    key: Hashable
    call: Call
    result: str


class TodoList(NamedTuple):
    items: list[Todo]
    number: int
    """The message that last changed it."""
    writers: set[Hashable]
    """The keys of the steps that wrote to a list. Told by itself, each would show a stale status."""


def follow(steps: Sequence[TodoStep]) -> TodoList:
    """The list after these calls. A call may write all of it, update items by id, or add one and be given its id."""
    items: dict[str, Todo] = {}
    newest, writers = -1, set()
    for at, (number, writer, call, _) in enumerate(steps):
        if not _HAS_STATUS.search(call.arguments) or not (arguments := _arguments(call)):
            continue
        if listed := _listed(arguments, items):
            items = items | listed if arguments.get("merge") is True else listed
        elif (status := _status(arguments)) and (key := _id(arguments)):
            if key not in items:
                added = _added(steps[max(at - _LOOKED_BACK, 0) : at], call.name)
                items |= {name: todo for name, (todo, _) in added.items() if name not in items}
                writers |= {adder for _, adder in added.values()}
            if key not in items:
                continue
            items[key] = Todo(_text(arguments) or items[key].text, status)
        else:
            continue
        newest = number
        writers.add(writer)
    return TodoList(list(items.values()), newest, writers)


def _arguments(call: Call) -> dict[str, Any]:
    try:
        value = json.loads(call.arguments) if len(call.arguments) <= MAX_PARSED_ARGUMENTS else None
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _listed(arguments: Mapping[str, Any], known: Mapping[str, Todo]) -> dict[str, Todo]:
    """The items of an argument that is a list of records with a status, or else the only argument and a checklist."""
    for value in arguments.values():
        if isinstance(value, list) and value and all(isinstance(item, dict) and _status(item) for item in value):
            keyed = {_id(item) or f"item {at}": item for at, item in enumerate(value)}
            texts = {key: _text(item) or (known[key].text if key in known else "") for key, item in keyed.items()}
            return {key: Todo(texts[key], _status(item)) for key, item in keyed.items() if texts[key]}
        if isinstance(value, str) and len(arguments) == 1:
            boxes = [_CHECKBOX.match(line) for line in value.split("\n") if line.strip()]
            if len(boxes) > 1 and all(boxes):
                found = (Todo(_one_line(box[2]), _BOXES[box[1].lower()]) for box in boxes if box)
                return {f"item {at}": todo for at, todo in enumerate(found)}
    return {}


def _added(steps: Sequence[TodoStep], updater: str) -> dict[str, tuple[Todo, Hashable]]:
    """Items that calls added one at a time, by the id in the result. Such a result repeats the item's text."""
    found = {}
    for _, adder, call, result in steps:
        key = re.search(r"#(\w+)", result) if call.name != updater and len(result) < 2 * _MOST_CHARACTERS else None
        if key and (text := _text(_arguments(call))) and text in result:
            found[key[1]] = Todo(text, "pending"), adder
    return found


def _status(item: Mapping[str, Any]) -> str:
    done = item.get("done", item.get("completed"))
    if isinstance(done, bool):
        return "completed" if done else "pending"
    status = item.get("status", item.get("state"))
    return status if isinstance(status, str) and (_OPEN.fullmatch(status) or _CLOSED.fullmatch(status)) else ""


def _id(item: Mapping[str, Any]) -> str:
    return next((str(value) for key, value in item.items() if key == "id" or key.endswith(("Id", "_id"))), "")


def _text(item: Mapping[str, Any]) -> str:
    return next((_one_line(item[key]) for key in _TEXT_KEYS if isinstance(item.get(key), str)), "")


def _one_line(text: str) -> str:
    return quote(clean(" ".join(text[:_MOST_CHARACTERS].split())))
