"""The made-up agent run that `pinfold demo` and `pinfold canary` play."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2

from pinfold.core.json import Json

SYSTEM = "You are a release engineer's assistant. You can run shell commands in the project's checkout."
TASK = "The nightly build of the billing service is red. Find out why, and get it green again."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "shell",
            "description": "Run a shell command.",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
        },
    }
]

RULE_AFTER = 2  # turns
_STEP_TOKENS = 48  # what the model says along the way does not matter
_ANSWER_TOKENS = 2048  # its last answer does, and it may reason first

_MODULES = ("invoice", "ledger", "refund", "tax", "currency", "payout", "dunning", "coupon")
_VERBS = ("round", "apply", "settle", "split", "convert", "reverse", "issue", "merge")
_NOUNS = ("total", "credit", "batch", "rate", "line", "period", "balance", "fee")


def _name(rng: random.Random) -> str:
    return f"{rng.choice(_VERBS)}_{rng.choice(_NOUNS)}"


def _tests(rng: random.Random, module: str) -> tuple[str, str]:
    lines = [f"tests/test_{module}.py::test_{_name(rng)} PASSED" for _ in range(rng.randrange(18, 30))]
    failing, cents = _name(rng), rng.randrange(1000, 9999)
    lines.insert(rng.randrange(len(lines)), f"tests/test_{module}.py::test_{failing} FAILED")
    lines += [
        f"E   AssertionError: {failing} gave {cents + 1} cents, expected {cents}",
        f"1 failed, {len(lines) - 1} passed",
    ]
    return f"pytest -v tests/test_{module}.py", "\n".join(lines)


def _source(rng: random.Random, module: str) -> tuple[str, str]:
    functions = [
        f"def {_name(rng)}(amount, context):\n    rate = context.{rng.choice(_NOUNS)}_rate\n"
        f"    return round(amount * rate, {rng.randrange(4)})\n"
        for _ in range(rng.randrange(9, 14))
    ]
    return f"cat billing/{module}.py", "\n".join(functions)


def _history(rng: random.Random, module: str) -> tuple[str, str]:
    commits = (
        f"{rng.getrandbits(28):07x} {_name(rng).replace('_', ' the ').capitalize()} in {module}" for _ in range(22)
    )
    return f"git log --oneline billing/{module}.py", "\n".join(commits)


def steps(seed: int) -> Iterator[tuple[str, str]]:
    """Commands and their output, without end."""
    rng = random.Random(seed)
    while True:
        module = rng.choice(_MODULES)
        yield from (look(rng, module) for look in (_tests, _source, _history))


@dataclass(frozen=True)
class Played:
    turn: str
    tokens_received: int
    tokens_sent: int
    message: Json


@dataclass
class SampleRun:
    """A stateless client that plays the sample. A model that makes no call is shown the step as an observation."""

    http: httpx2.Client
    origin: str
    conversation: str
    fields: Json
    budget: int | None = None

    def __post_init__(self) -> None:
        self.messages: list[Json] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]

    def ask(self, max_tokens: int) -> Played:
        """Raises httpx2.HTTPError if the gateway does not answer it."""
        headers = {"x-pinfold-conversation": self.conversation, "x-pinfold-budget": str(self.budget or "")}
        body = {**self.fields, "max_tokens": max_tokens, "messages": self.messages}
        response = self.http.post(f"{self.origin}/v1/chat/completions", json=body, headers=headers).raise_for_status()
        reply = response.json()["choices"][0]["message"]
        message = {"role": "assistant", "content": reply.get("content") or ""}
        self.messages.append(message | ({"tool_calls": reply["tool_calls"]} if reply.get("tool_calls") else {}))
        sizes = (int(response.headers[f"x-pinfold-tokens-{kind}"]) for kind in ("received", "sent"))
        return Played(response.headers["x-pinfold-turn"], next(sizes), next(sizes), self.messages[-1])

    def observe(self, command: str, output: str) -> None:
        calls = self.messages[-1].get("tool_calls", [])
        self.messages += [{"role": "tool", "tool_call_id": call["id"], "content": output} for call in calls]
        if not calls:
            self.tell(f"Observation:\n$ {command}\n{output}")

    def tell(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def play(self, rule: str, question: str, turns: int, seed: int) -> Iterator[tuple[Played, bool]]:
        """Each turn, and whether the rule has been stated by then. The last turn asks the question."""
        for number, (command, output) in zip(range(1, turns), steps(seed), strict=False):
            yield self.ask(_STEP_TOKENS), number > RULE_AFTER
            said = {RULE_AFTER: rule, turns - 1: question}.get(number)
            if not said or self.messages[-1].get("tool_calls"):
                self.observe(command, output)
            if said:
                self.tell(said)
        yield self.ask(_ANSWER_TOKENS), True
