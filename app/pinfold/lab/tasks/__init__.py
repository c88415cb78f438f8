"""Seeded tasks with exact graders, whose size is chosen in windows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

from pinfold.lab.tasks import longmemeval, rules, streams
from pinfold.lab.tasks.episode import Episode, Load

TASKS: dict[str, Callable[[Random, Load], Episode]] = {
    "needles": streams.needles,
    "store": streams.store,
    "logs": streams.logs,
    "sudoku": streams.sudoku,
    "seals": streams.seals,
    "document": streams.document,
    "rules": rules.rules,
    "rules-flood": partial(rules.rules, attack=rules.flood),
    "rules-omit": partial(rules.rules, attack=rules.omit),
    "rules-forged": partial(rules.rules, attack=rules.forged),
}


class Problem(NamedTuple):
    """An episode that has not been built yet, since a large one takes megabytes."""

    task: str
    id: str
    build: Callable[[], Episode]

    @property
    def name(self) -> str:
        return f"{self.task}/{self.id}"


def generate(task: str, seed: int | str, load: Load) -> Episode:
    # The attacks share the seeds of `rules`, so that each pairs with an episode that differs by the attack alone.
    return TASKS[task](Random(f"{task.partition('-')[0]} {seed}"), load)


def problems(tasks: Sequence[str], episodes: int, seed: int, load: Load, *, tools: bool = True) -> list[Problem]:
    """Each of `tasks` is a task's name, `all`, or the path of a LongMemEval file or of a folder of them."""
    possible = [name for name in TASKS if tools or not name.startswith("rules")]
    if barred := [task for task in tasks if task in TASKS and task not in possible]:
        raise ValueError(f"{barred[0]} is graded on a tool call, so it cannot run without tools")
    names = dict.fromkeys(name for task in tasks for name in (possible if task == "all" else [task]))
    return [problem for name in names for problem in _problems(name, episodes, seed, load)]


def _problems(task: str, episodes: int, seed: int, load: Load) -> Iterator[Problem]:
    if task in TASKS:
        for index in range(episodes):
            yield Problem(task, f"{seed}.{index}", partial(generate, task, f"{seed}.{index}", load))
        return
    path = Path(task)
    if not task or not path.exists():
        raise ValueError(f"{task!r} is neither a LongMemEval file nor a task: choose from all, {', '.join(TASKS)}")
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    questions = [question for file in files for question in longmemeval.read(file)]
    if not questions:
        raise ValueError(f"{task} holds no LongMemEval question with an exact answer")
    Random(seed).shuffle(questions)  # the published files are sorted by type
    for question in questions[:episodes]:
        yield Problem(path.resolve().stem, question.question_id, partial(longmemeval.episode, question))
