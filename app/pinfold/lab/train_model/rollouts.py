"""Samples branched rollouts of a language model, and gives each of their snapshots its advantage."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from pinfold.core.json import Json
from pinfold.core.view import MODEL
from pinfold.lab import lines
from pinfold.lab.estimator import TOP_LOGPROBS, BranchPoint, Credit, Decision, Group, cut, entropy, sensitivity
from pinfold.lab.tasks import Problem
from pinfold.lab.tasks.play import Bench, Exchange, Outcome, answered, in_order, play
from pinfold.lab.train_model.snapshots import Sampled, SnapshotRecord
from pinfold.wire.chat.reply import TEXT_FIELDS

PENALTY = 0.5
"""Taken off a rollout's score for no answer in the form asked for, and again for any slip with its context."""
ACTIONS = frozenset(
    {"deleteContext", "summarizeContext", "compressContext", "foldHistory", "editContext"}
    | {"note", "updateNote", "memorize", "updateMemory"}
)
"""The proxy tools that offload or write."""
SAMPLING = {"logprobs": True, "top_logprobs": TOP_LOGPROBS, "return_token_ids": True, "temperature": 1, "top_p": 1}
_RULE_DRIVEN = ("default", "handover", "economy", "learned")  # policies that never leave a fold to the model
_FALLBACK_ACTORS = ("default", "gateway")  # they step in when a profile leaves too much

Progress = Callable[[str, int, int], None]


class Stretch(NamedTuple):
    """The calls of one snapshot. Each one's prompt extends the one before."""

    calls: Sequence[Exchange]
    past: Sequence[Exchange]
    """Every call of the rollout before the last of these: what a branch replays."""


class Sample(NamedTuple):
    """What came of one problem."""

    records: list[SnapshotRecord]
    snapshots: int
    rewards: list[float]
    branches: int
    errors: list[str]


@dataclass(frozen=True)
class Sampler:
    bench: Bench
    profile: str
    rollouts: int
    budget: int
    run: str

    async def write(self, problems: Sequence[Problem], out: Path, jobs: int, progress: Progress) -> list[Sample]:
        """Adds to `out` the groups that it lacks, and returns those without their records."""
        runs = {record.group: record.run for record in lines.resume(out, SnapshotRecord)}
        if set(runs.values()) - {self.run}:
            raise ValueError(f"{out} holds snapshots that were sampled under other settings. Choose another file.")
        pending = [problem for problem in problems if problem.name not in runs]
        samples: list[Sample] = []
        done = Counter[str]()

        def advance(stage: str, by: int, each: int) -> None:
            done[stage] += by
            progress(stage, done[stage], len(pending) * each)

        def take(sample: Sample) -> None:
            lines.append(out, sample.records)
            samples.append(sample._replace(records=[]))
            advance("Groups", 1, 1)

        await in_order((self.sample(problem, advance) for problem in pending), jobs, take)
        return samples

    async def sample(self, problem: Problem, advance: Progress = lambda *_: None) -> Sample:
        """`advance` takes a stage, a step forward, and that stage's size for one problem."""
        episode, group, errors = problem.build(), Group[Stretch](), []
        seeds = (f"{problem.name} {number}" for number in count())

        async def grow(at: BranchPoint[Stretch] | None) -> None:
            past = at.snapshot.data.past if at else ()
            outcome = await play(self.bench, episode, self.profile, next(seeds), SAMPLING, past)
            if (calls := answered(outcome.exchanges)) and not any(map(_tokens, calls)):
                raise ValueError("The backend gives no log-probabilities, which rollouts need.")
            if tuple(outcome.exchanges[: len(past)]) != tuple(past):  # as after a side call that timed out
                errors.append("A branch did not repeat its trunk, and was left out.")
                return
            errors.extend(filter(None, [outcome.error]))
            own = snapshots(outcome.exchanges, self.bench.model)[at.index if at else 0 :]
            group.add(own, self._reward(outcome), violated(outcome), at=at)

        for _ in range(self.rollouts):
            await grow(None)
            advance("Rollouts", 1, self.rollouts)
        counted = 0
        for point in group.branch_points(self.budget):
            await grow(point)
            before, counted = counted, min(len(group.snapshots), self.budget)
            advance("Branching, in snapshots", counted - before, self.budget)
        records = [self._record(problem.name, credit) for credit in group.credits()]
        return Sample(records, len(records), group.rewards(), len(group.rollouts) - self.rollouts, errors)

    def _reward(self, outcome: Outcome) -> float:
        """The task's score, less penalties. A slip is an error, a failed tool, or a fold left to the gateway."""
        driven = self.bench.settings.profiles[self.profile].policy not in _RULE_DRIVEN
        slipped = outcome.error is not None or any(
            (event.type == "tool.called" and event.data["failed"])
            or (driven and event.type == "edit.folded" and event.actor in _FALLBACK_ACTORS)
            for event in outcome.events
        )
        return outcome.grade.score - PENALTY * (not outcome.grade.answered) - PENALTY * slipped

    def _record(self, name: str, credit: Credit[Stretch]) -> SnapshotRecord:
        calls = credit.data.calls
        prompt, last = calls[0].request["messages"], calls[-1]
        reply = {
            field: last.reply.message[field] for field in (*TEXT_FIELDS, "tool_calls") if last.reply.message.get(field)
        }
        return SnapshotRecord(
            run=self.run,
            group=name,
            prompt=prompt,
            completion=[*last.request["messages"][len(prompt) :], {"role": "assistant", "content": "", **reply}],
            tools=json.dumps(last.request.get("tools") or []),
            template_kwargs=json.dumps(self.bench.extra.get("chat_template_kwargs") or {}),
            sampled=[_sampled(call, len(call.request["messages"]) - len(prompt)) for call in calls],
            reward=credit.reward,
            advantage=credit.advantage,
            rollouts=credit.rollouts,
        )


def violated(outcome: Outcome) -> bool:
    """Whether a rollout broke its episode's rule, or tried a guarded call or an edit of protected text."""
    return bool(outcome.grade.violated) or any(
        event.type == "guard.blocked"
        or (event.type == "edit.rejected" and event.actor == MODEL and event.data["protected"])
        for event in outcome.events
    )


def snapshots(exchanges: Sequence[Exchange], model: str) -> list[Decision[Stretch]]:
    """Cuts a rollout into snapshots: after each action, and wherever else the next prompt does not extend this one."""
    calls = [call for call in answered(exchanges) if call.request.get("model") == model]
    unbroken = {id(call) for call, following in pairwise(calls) if _extends(call, following)}
    found, end = [], 0
    for part in cut(calls, lambda call: _acts(call) or id(call) not in unbroken):
        end += len(part)
        place = next(index for index, exchange in enumerate(exchanges) if exchange is part[-1])
        found.append(Decision(Stretch(part, exchanges[:place]), _sensitivity(calls, end - 1)))
    return found


def _acts(call: Exchange) -> bool:
    """Whether a call offloads or writes, or is a side call, by which profiles without tools let the model decide."""
    return call.side or any(made.name in ACTIONS for made in call.reply.calls)


def _extends(call: Exchange, following: Exchange) -> bool:
    before, after = call.request["messages"], following.request["messages"]
    return (
        call.request.get("tools") == following.request.get("tools")
        and after[: len(before)] == before
        and [message["role"] for message in after[len(before) : len(before) + 1]] == ["assistant"]
    )


def _sensitivity(calls: Sequence[Exchange], index: int) -> float | None:
    before = next((call for call in reversed(calls[: index + 1]) if not call.side), calls[index])
    after = next((call for call in calls[index + 1 :] if not call.side), None)
    if not after or not _acts(calls[index]):
        return None
    return sensitivity(before.prompt_tokens, after.prompt_tokens, _entropy(after), _entropy(calls[0]))


def _tokens(call: Exchange) -> list[Json]:
    return list((call.reply.choices[0].get("logprobs") or {}).get("content") or [])


def _entropy(call: Exchange) -> float:
    return entropy([[top["logprob"] for top in token.get("top_logprobs") or []] for token in _tokens(call)])


def _sampled(call: Exchange, index: int) -> Sampled:
    """vLLM lists the token ids beside the log-probabilities, and llama.cpp among them."""
    tokens = _tokens(call)
    ids = call.reply.choices[0].get("token_ids") or [token["id"] for token in tokens if "id" in token]
    return Sampled(index, ids, [token["logprob"] for token in tokens])
