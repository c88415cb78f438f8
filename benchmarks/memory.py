"""After a long chat, is the evidence for the last question in the prompt? Usage: python benchmarks/memory.py FILE ...

The files are LongMemEval's (Di Wu et al., MIT), whose authors marked the turns that hold each answer. A chat goes
through a real gateway turn by turn, to a stand-in that gives the recorded replies and calls no tool. So this measures
what a model could see, and not whether it would answer well.
"""

import argparse
import asyncio
import json
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import httpx2

from pinfold.core.json import dump
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.settings import Settings

MODEL, MAX_TOKENS = "recorded", 1024


class RecordedBackend:
    """Gives the reply that it is handed, and counts the tokens that a prefix cache would have missed."""

    def __init__(self, window):
        self.window, self.parser, self.reply, self.prompt, self.missed = window, None, None, [], 0

    def answer(self, request):
        if request.url.path == "/v1/models":
            return httpx2.Response(200, json={"data": [{"id": MODEL, "max_model_len": self.window}]})
        if request.url.path not in ("/tokenize", "/v1/chat/completions"):
            return httpx2.Response(404)
        prompt = [self.parser.message(dump(message)) for message in json.loads(request.content)["messages"]]
        tokens = sum(message.tokens for message in prompt)
        if request.url.path == "/tokenize":
            return httpx2.Response(200, json={"count": tokens, "max_model_len": self.window})
        self.missed += tokens
        for old, new in zip(self.prompt, prompt, strict=False):
            if old.raw != new.raw:
                break
            self.missed -= new.tokens
        self.prompt = prompt
        choice = {"index": 0, "message": self.reply, "finish_reason": "stop"}
        return httpx2.Response(200, json={"choices": [choice], "usage": {"prompt_tokens": tokens}})


def chat_of(question):
    """The messages, with each session's date at its start, and the texts that are the evidence."""
    messages, evidence = [], []
    for date, session in zip(question["haystack_dates"], question["haystack_sessions"], strict=True):
        for position, said in enumerate(session):
            stamp = "" if position else f"[{date}] "
            messages.append({"role": said["role"], "content": stamp + said["content"]})
            if said.get("has_answer"):
                evidence.append(said["content"].strip())
    messages.append({"role": "user", "content": f"[{question['question_date']}] {question['question']}"})
    return [*messages, {"role": "assistant", "content": str(question["answer"])}], evidence


async def play(messages, options):
    """The text of the last prompt, and the cache misses over those of a history that is never edited."""
    roles = [message["role"] for message in messages]
    replies = [n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["user", "assistant"]]
    backend = RecordedBackend(options.window)
    with TemporaryDirectory() as folder:
        settings = Settings(database=f"sqlite:///{folder}/log.db", embedder=options.embedder)
        async with GatewayCore(settings, httpx2.MockTransport(backend.answer)) as gateway:
            backend.parser, vectors = gateway.services.parser, gateway.services.retriever.vectors
            for number in replies[-1:] if options.at_once else replies:
                backend.reply = messages[number]
                body = dump({"model": MODEL, "messages": messages[:number], "max_tokens": MAX_TOKENS})
                await (await gateway.open(TurnRequest(await gateway.parse(body)))).complete()
                if vectors:
                    await vectors.catch_up()  # as it would while the user reads the reply
            unedited = sum(backend.parser.message(dump(message)).tokens for message in messages)
    return "\n".join(message.text for message in backend.prompt), backend.missed / unedited


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("files", nargs="+", type=Path, help="each holds a question, or a list of them")
    arguments.add_argument("--window", type=int, default=16_384)
    arguments.add_argument("--embedder")
    arguments.add_argument("--at-once", action="store_true", help="send the whole history with the question")
    options, results = arguments.parse_args(), []
    for path in options.files:
        found = json.loads(path.read_text("utf-8-sig"))
        for question in found if isinstance(found, list) else [found]:
            messages, evidence = chat_of(question)
            if evidence:  # some questions have no answer, on purpose
                prompt, prefill = asyncio.run(play(messages, options))
                results.append((all(text in prompt for text in evidence), prefill))
                print(question["question_id"], "seen" if results[-1][0] else "missed", f"{prefill:.2f}", flush=True)
    seen, prefill = map(fmean, zip(*results, strict=True))
    print(f"{len(results)} questions: evidence in the prompt for {seen:.0%}, prefill {prefill:.2f}")


if __name__ == "__main__":
    main()
