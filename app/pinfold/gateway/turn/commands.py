"""`pinfold rules`, `pinfold drop 2` and `pinfold keep 2`, which a run's user types to the agent.

The gateway answers them itself. They reach only the rules that this user typed, so no other owner's can be weakened.
"""

import json
import re
from collections.abc import Sequence

from sqlalchemy import Connection

from pinfold.core.hold import last_words
from pinfold.core.pin import Pin, PinSpec
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.services import Services
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.typed_rules import reading_of
from pinfold.store import pins
from pinfold.wire.chat.reply import Reply

_COMMAND = re.compile(r"pinfold\s+(?:rules|(?P<verb>drop|keep)(?P<numbers>(?:[\s,]+#?[0-9]{1,4}){0,50}))\.?", re.I)
_NUMBERED = "rules.numbered"
"""The key, in a branch's state, of the rules that have been listed. A rule keeps its number when another is dropped."""
_USAGE = "`pinfold drop N` ends a rule. `pinfold keep N` saves it for this project, for every session and agent."


async def answer_command(services: Services, setup: TurnSetup, compiler: TurnCompiler) -> Reply | None:
    """Carries out the command that is the whole of the user's new message. None if there is none."""
    inputs = setup.inputs
    if not (services.settings.is_for_a_run and inputs.applies) or inputs.purpose:
        return None
    if not (command := _COMMAND.fullmatch(last_words(inputs.chat.history) or "")):
        return None
    rules = _OwnRules(services, setup, compiler)
    verb, done = (command["verb"] or "").lower(), []
    for number in map(int, re.findall("[0-9]+", command["numbers"] or "")):
        done.append(await rules.change(verb, number))
    message = {"role": "assistant", "content": "\n\n".join([*done, rules.listing()])}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return Reply({"model": inputs.chat.model, "choices": [choice]})


class _OwnRules:
    """The rules that the user typed in this conversation, and those that they have kept for the project."""

    def __init__(self, services: Services, setup: TurnSetup, compiler: TurnCompiler) -> None:
        self._services, self._setup, self._found = services, setup, compiler.pins.found
        self._project = setup.request.project
        typed = [pin for pin in compiler.branch.pins if not pin.file and pin.role == "user"]
        self._pins: dict[str, list[Pin]] = {}
        """By text, since a rule that was kept is also still its conversation's."""
        for pin in (*typed, *(pin for pin in compiler.pins.registry if pin.typed)):
            self._pins.setdefault(pin.text, []).append(pin)
        self._others = len(compiler.pins.all) - sum(map(len, self._pins.values()))
        state = compiler.branch.state
        self._numbered = dict(enumerate(dict.fromkeys([*json.loads(state.get(_NUMBERED, "[]")), *self._pins]), 1))
        state[_NUMBERED] = json.dumps(list(self._numbered.values()))

    async def change(self, verb: str, number: int) -> str:
        """Drops or keeps a rule, and says what came of it."""
        text = self._numbered.get(number, "")
        if not (same := self._pins.get(text)):
            return f"There is no rule {number}."
        database, tenant = self._services.database, self._setup.inputs.tenant

        def write(connection: Connection) -> str:
            registry = pins.Registry(connection, database, tenant, "user", self._services.file_keys)
            if verb == "keep":
                return self._keep(registry, same)
            pins.save_found(connection, tenant, self._setup.vault, self._found, {})  # it may have come with this turn
            return self._drop(registry, same)

        try:
            return f"Rule {number} {await database.write(write)}: {text}"
        except pins.TooManyPins as error:
            return f"Rule {number} was not kept. {error}"

    def _keep(self, registry: pins.Registry, same: list[Pin]) -> str:
        if not any(pin.typed for pin in same):
            fields = {"kind": same[0].kind, "text": same[0].text, "placement": "project", "typed": True}
            spec = PinSpec.model_validate({**fields, "project": self._project, "user": self._setup.vault.user})
            same.append(Pin(registry.create(spec), spec.kind, "registry", spec.text, typed=True))
        return "is kept for this project"

    def _drop(self, registry: pins.Registry, same: Sequence[Pin]) -> str:
        rows = [row for pin in same if (row := registry.get(pin.id, lock=True))]
        if any(row.configured or (row.source == "registry" and not row.project_key) for row in rows):
            return "was also set outside this chat, and can only be changed there"
        for row in rows:
            registry.release(row, "dropped by its user")
        del self._pins[same[0].text]
        return "is dropped, and no longer applies"

    def listing(self) -> str:
        lines = [self._line(number, text) for number, text in self._numbered.items() if text in self._pins]
        parts = ["Your rules:", "\n".join(lines), _USAGE] if lines else ["You have no rules here. Type one to set it."]
        if self._others:
            parts.append(f"Pins from config files, instruction files or an admin also apply: {self._others}.")
        return "\n\n".join(parts)

    def _line(self, number: int, text: str) -> str:
        reading = reading_of(text, self._setup.request.chat.tools.names, self._setup.inputs.profile.bind_rules)
        notes = [f"stops {reading}" if reading else "only shown to the model"]
        notes += ["kept for this project"] * any(pin.typed for pin in self._pins[text])
        # A Markdown list would be renumbered where a rule has been dropped.
        return f"- [{number}] {' '.join(text.split())} ({'; '.join(notes)})"
