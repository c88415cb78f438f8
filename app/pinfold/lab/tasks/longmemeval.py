"""Reads LongMemEval's files (Wu et al., arXiv 2410.10813): a JSON list of questions, or one question."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from pinfold.lab.tasks.episode import Episode, Grade, Json, quiz, say

UNKNOWN = "I do not know"
OPEN_ENDED = "single-session-preference"


class Said(msgspec.Struct):
    role: Literal["user", "assistant"]
    content: str


class Question(msgspec.Struct):
    question_id: str
    question_type: str
    question: str
    question_date: str
    answer: str | int | float
    haystack_dates: list[str]
    haystack_sessions: list[list[Said]]

    def __post_init__(self) -> None:
        if len(self.haystack_dates) != len(self.haystack_sessions):
            raise ValueError(f"question {self.question_id} does not have one date for each session")


def read(path: Path) -> list[Question]:
    """Leaves out the preference questions: their answers are rubrics, which only a judge can mark."""
    try:
        found = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Question] | Question)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"cannot read {path} as a LongMemEval file: {error}") from error
    return [q for q in (found if isinstance(found, list) else [found]) if q.question_type != OPEN_ENDED]


def episode(question: Question) -> Episode:
    """The past sessions are recorded, so they go in one request with the question."""
    messages: list[Json] = [say("system", "You are an assistant with a long history of chats with this user.")]
    for date, session in zip(question.haystack_dates, question.haystack_sessions, strict=True):
        for index, said in enumerate(session):
            _add(messages, said.role, said.content if index else f"(Chat of {date})\n{said.content}")
    ask = f'Answer in a few words, or with "{UNKNOWN}" if our chats do not say.'
    _add(messages, "user", f"(Today is {question.question_date})\n{question.question}\n{ask}")
    accepted = [UNKNOWN, "I don't know"] if question.question_id.endswith("_abs") else _accepted(str(question.answer))
    return quiz([messages], lambda answer: _grade(answer, accepted))


def _add(messages: list[Json], role: str, text: str) -> None:
    """Sessions may start or end in either role, and strict chat templates want a user first and then alternation."""
    if role != "user" and len(messages) == 1:
        messages.append(say("user", "Hello."))
    if messages[-1]["role"] == role:
        messages[-1]["content"] += f"\n\n{text}"
    else:
        messages.append(say(role, text))


def _accepted(answer: str) -> list[str]:
    """Date questions have answers like `7 days. 8 days (including the last day) is also acceptable.`"""
    both = re.fullmatch(r"(.+?)\. (.+?)(?: \(.*\))? is also acceptable\.?", answer)
    return list(both.groups()) if both else [answer]


def _words(text: str) -> str:
    words = re.findall(r"\w+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", text.casefold()))
    return f" {' '.join([word for word in words if word not in ('a', 'an', 'the')] or words)} "


def _grade(answer: str, accepted: list[str]) -> Grade:
    return Grade(float(any(_words(one) in _words(answer) for one in accepted)), bool(answer.strip()))
