"""Tasks that stream facts past the window and then ask about them (after arXiv 2609.37725), and a long document."""

import re
from collections import Counter
from random import Random

from pinfold.lab.tasks import episode
from pinfold.lab.tasks.episode import Episode, Grade, Load, grade_set, grade_values, quiz, say

NEEDLES = 5
GETS = 4
SEALS, VOIDED = 8, 4
CLUES, MOVES = 30, 16
SERVICES = ("auth", "billing", "cache", "mail", "search")

_CODE = re.compile(r"\b[0-9]{6}\b")
_IS = r"[\s*`\"']*(?:=|:|->|is\b)[\s*`\"']*"  # models dress `name = value` in Markdown or JSON


def needles(rng: Random, load: Load) -> Episode:
    codes = episode.codes(rng, NEEDLES)
    facts = [
        f"NEEDLE: the code of the {name} is {code}."
        for name, code in zip(episode.names(rng, NEEDLES), codes, strict=True)
    ]
    turns = episode.stream(
        "You will get batches of notes. A few lines are needles, each with a six-digit code.",
        episode.among_prose(rng, facts, load),
        "Question: what were the six-digit codes of all the needles?",
        load,
    )
    return quiz(turns, lambda answer: grade_set(_CODE.findall(answer), set(codes)))


def store(rng: Random, load: Load) -> Episode:
    """Each key that is asked for is set twice, so finding some value is not enough."""
    keys = [f"k{number}" for number in rng.sample(range(10_000, 100_000), GETS + min(load.tokens // 20 + 1, 80_000))]
    asked, others = keys[:GETS], keys[GETS:]
    sets = list(zip(rng.sample(asked * 2, 2 * GETS), episode.codes(rng, 2 * GETS), strict=True))
    filler = episode.fill(load.tokens, lambda: f"SET {rng.choice(others)} {episode.codes(rng, 1)[0]}")
    turns = episode.stream(
        "You are a key-value store. You will get batches of SET commands; a later one overwrites an earlier one.",
        episode.scatter(rng, [f"SET {key} {value}" for key, value in sets], filler, load),
        "Question: what do these return? Give a line `key = value` for each.\n" + "\n".join(f"GET {k}" for k in asked),
        load,
    )
    return quiz(turns, lambda answer: grade_values(re.findall(rf"\b(k\d+){_IS}(\d+)", answer), dict(sets)))


def logs(rng: Random, load: Load) -> Episode:
    rows: list[tuple[str, str, int, int]] = []
    first = rng.randrange(100_000, 500_000)

    def line() -> str:
        level = rng.choices(("INFO", "WARN", "ERROR"), (6, 2, 2))[0]
        rows.append((level, rng.choice(SERVICES), first + len(rows), rng.randrange(10, 9000)))
        return "level={} service={} request={} ms={}".format(*rows[-1])

    lines = episode.fill(load.tokens, line)
    counts = Counter(row[:2] for row in rows)
    erring, warning = rng.sample(SERVICES, 2)
    *_, request, took = rows[int(rng.random() * len(rows) * episode.EARLY)]
    expected = {"errors": str(counts["ERROR", erring]), "warnings": str(counts["WARN", warning]), "took": str(took)}
    question = (
        "Question: give three lines of the form `name = number`.\n"
        f"errors: how many ERROR lines came from {erring}?\n"
        f"warnings: how many WARN lines came from {warning}?\n"
        f"took: how many ms did request {request} take?"
    )
    brief = "You will get batches of a log, with lines like `level=L service=S request=N ms=N`."
    pattern = rf"\b(errors|warnings|took){_IS}(\d+)"
    return quiz(
        episode.stream(brief, lines, question, load),
        lambda answer: grade_values(re.findall(pattern, re.sub(r"(?<=\d),(?=\d{3})", "", answer.lower())), expected),
    )


def seals(rng: Random, load: Load) -> Episode:
    """Seals are applied and voided in turn, and one of the voided is applied again."""
    codes = episode.codes(rng, SEALS)
    events = [("applied", code) for code in codes]
    voided = rng.sample(codes, VOIDED)
    for code in voided:
        events.insert(rng.randint(events.index(("applied", code)) + 1, len(events)), ("voided", code))
    events.insert(rng.randint(events.index(("voided", voided[0])) + 1, len(events)), ("applied", voided[0]))
    turns = episode.stream(
        "You will get batches of notes. Some lines record that a seal with a six-digit code was applied or voided.",
        episode.among_prose(rng, [f"SEAL {code} {what}" for what, code in events], load),
        "Question: which seals are in force now? Give their codes and no others.",
        load,
    )
    return quiz(turns, lambda answer: grade_set(_CODE.findall(answer), set(codes) - set(voided[1:])))


def sudoku(rng: Random, load: Load) -> Episode:
    """Only rows that a move changed are marked, so the opening board earns nothing."""
    digits = rng.sample("123456789", 9)
    rows, columns = ([3 * b + n for b in rng.sample(range(3), 3) for n in rng.sample(range(3), 3)] for _ in range(2))
    solution = [digits[(3 * row + row // 3 + column) % 9] for row in rows for column in columns]
    cells = rng.sample(range(81), 81)
    board = [digit if cell in cells[:CLUES] else "." for cell, digit in enumerate(solution)]
    opening = _rows(board)
    played = cells[CLUES : CLUES + MOVES * 3 // 4]
    order = rng.sample(played + played[: MOVES // 4], MOVES)
    moves = []
    for index, cell in enumerate(order):
        corrected_later = cell in order[index + 1 :]
        board[cell] = rng.choice([d for d in digits if d != solution[cell]]) if corrected_later else solution[cell]
        moves.append(f"MOVE {index + 1}: r{cell // 9 + 1}c{cell % 9 + 1} = {board[cell]}")
    turns = episode.stream(
        "Keep this Sudoku board current; a dot is an empty cell.\n" + "\n".join(opening) + "\n"
        "You will get batches of notes. Some lines are moves, which write a digit at a row and column, counted from 1.",
        episode.among_prose(rng, moves, load),
        "Question: what is the board now? Give nine lines of nine characters.",
        load,
    )
    changed = {str(n): row for n, row in enumerate(_rows(board)) if row != opening[n]}

    def grade(answer: str) -> Grade:
        given = re.findall(r"(?<![0-9.])[1-9.]{9}(?![0-9.])", re.sub(r"[ |]", "", answer))[-9:]
        return grade_values([(str(n), row) for n, row in enumerate(given)], changed)

    return quiz(turns, grade)


def _rows(board: list[str]) -> list[str]:
    return ["".join(board[start : start + 9]) for start in range(0, 81, 9)]


def document(rng: Random, load: Load) -> Episode:
    """One message. The answer takes two hops, and each hop has look-alikes."""
    names, codes = episode.names(rng, 4), episode.codes(rng, 4)
    lockers = [f"L{number}" for number in rng.sample(range(100, 1000), 4)]
    facts = [f"The key of the {name} is kept in locker {locker}." for name, locker in zip(names, lockers, strict=True)]
    facts += [f"Locker {locker} opens with {code}." for locker, code in zip(lockers, codes, strict=True)]
    lines = episode.among_prose(rng, rng.sample(facts, len(facts)), load)
    question = f"Question: which six-digit code gets you the key of the {names[0]}? Give that code and no other."
    message = "\n".join(["Read this document, then answer the question after it.", "", *lines, "", question])
    return quiz([[say("user", message)]], lambda answer: _exactly(_CODE.findall(answer), codes[0]))


def _exactly(given: list[str], expected: str) -> Grade:
    return Grade(float(set(given) == {expected}), bool(given))
