"""Measures what a recall adds to a turn, in branches of 100K and 1M tokens. Usage: python benchmarks/recall.py

Each turn brings the index up to date, searches it and writes the block. The peer is the plain way to do the search
alone: BM25 from SQLite's FTS5, with an index that is kept between turns and takes each new message. Times are CPU time.
"""

import itertools
import random
import sqlite3
import time
from dataclasses import replace
from statistics import median

from pinfold.backends.tokens import counter
from pinfold.compiler.retrieval.evidence import gather
from pinfold.compiler.retrieval.recall import recall
from pinfold.compiler.retrieval.search import Retriever
from pinfold.core.context import Context
from pinfold.core.json import dump
from pinfold.core.view import Item
from pinfold.wire.chat.request import Parser

SIZES = (100_000, 1_000_000)  # tokens
BUDGET, SHOWN, TURNS = 14_000, 8, 40
COMMON = "the of and to a in is that it for was on with as I my at by this had not are but from or have an they which"
REQUESTS = {
    "an order with a key": "Cancel order {key} and confirm it.",
    "an ordinary turn": "Thanks. Now make it shorter, and leave out the {last}.",
    "a question about the user": "How many times did I take my {a} to the {b}?",
    "a look back": "Remind me what you said about the {a} and the {b}.",
}

count = counter()
parser = Parser(count)


class Chat:
    """A made-up chat whose words are as unevenly common as a real language's."""

    def __init__(self, tokens):
        self.rng = random.Random(0)
        syllables = [first + second for first in "bdfgklmnprstv" for second in "aeiou"]
        self.words = COMMON.split() + ["".join(self.rng.choices(syllables, k=3)) for _ in range(20_000)]
        self._odds = list(itertools.accumulate(1 / rank for rank in range(1, len(self.words) + 1)))
        self.messages, self.keys = [], []
        while tokens > 0:
            self.keys.append(f"ORD-{self.rng.randrange(10**7)}")
            tokens -= self.add("user", f"{self.prose(3)} My order is {self.keys[-1]}.")
            tokens -= self.add("assistant", self.prose(14))

    def prose(self, sentences):
        return " ".join(
            " ".join(self.rng.choices(self.words, cum_weights=self._odds, k=12)) + "." for _ in range(sentences)
        )

    def add(self, role, text):
        self.messages.append(parser.message(dump({"role": role, "content": text})))
        return self.messages[-1].tokens

    def context(self):
        """All but the last few messages are folded."""
        end = len(self.messages)
        view = (Item(None, "folded", "", ((0, end - SHOWN - 1),), 10), *map(Item, range(end - SHOWN, end)))
        return Context(tuple(self.messages), view, BUDGET, count, arrived=end - 1, order=range(end))


class Peer:
    def __init__(self):
        self.index, self.indexed = sqlite3.connect(":memory:"), 0
        self.index.execute("create virtual table said using fts5(text, tokenize=porter)")

    def search(self, messages):
        self.index.executemany("insert into said values (?)", [(each.text,) for each in messages[self.indexed :]])
        self.indexed = len(messages)
        words = " OR ".join(f'"{word}"' for word in messages[-1].text.split())
        return self.index.execute("select rowid from said(?) order by rank limit 100", [words]).fetchall()


def recalled(retriever, context):
    return recall(replace(context, evidence=gather(retriever, context)), BUDGET, "benchmark")


def milliseconds(job, *arguments):
    began = time.process_time()
    result = job(*arguments)
    return (time.process_time() - began) * 1000, result


def measure(tokens):
    """By kind of turn: pinfold's median time, the peer's, and the median size of the block."""
    chat, retriever, peer = Chat(tokens), Retriever(), Peer()
    first = milliseconds(recalled, retriever, chat.context())[0], milliseconds(peer.search, chat.messages)[0], 0
    turns = {name: [] for name in REQUESTS}
    for _, (name, request) in itertools.product(range(TURNS), REQUESTS.items()):
        a, b = chat.rng.sample(chat.words[100:1000], 2)
        last = max(chat.messages[-1].text.replace(".", "").split(), key=len)
        chat.add("user", request.format(key=chat.rng.choice(chat.keys), a=a, b=b, last=last))
        ours, blocks = milliseconds(recalled, retriever, chat.context())
        turns[name].append((ours, milliseconds(peer.search, chat.messages)[0], sum(count(b.text) for b in blocks)))
        chat.add("assistant", chat.prose(2))
    medians = {name: tuple(map(median, zip(*rows, strict=True))) for name, rows in turns.items()}
    return medians | {"the first index, once": first}


def main():
    small, large = map(measure, SIZES)
    print(f"{'':28}{'100K ms':>9}{'1M ms':>9}{'growth':>8}{'peer 1M':>9}{'ratio':>7}{'tokens':>8}")
    for name, (ours, peer, size) in large.items():
        before = small[name][0]
        print(f"{name:28}{before:9.1f}{ours:9.1f}{ours / before:8.1f}{peer:9.1f}{ours / peer:7.1f}{size:8.0f}")


if __name__ == "__main__":
    main()
