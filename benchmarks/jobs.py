"""Two whole jobs of about five 16K windows each, played behind pinfold and behind an agent's own summary.

    python benchmarks/jobs.py --upstream http://127.0.0.1:8000/v1 --model NAME

The bulk is real text from Python's own library and language reference. The facts that are marked are drawn from the
seed, so no model knows them. There are more of them than a summary holds, and the last requests need early ones.
"""

import argparse
import importlib
import inspect
import json
import os
import random
import re
import sys
import tempfile
from pydoc_data.topics import topics

import openai
from harness import started

from pinfold.backends.tokens import counter

WINDOW, REPLY_TOKENS, MOST_STEPS = 16_384, 1536, 90
SUMMARY_REQUEST = (
    "Your summary will take the place of this conversation. Use up to 700 words for all that is needed to go on: what "
    "was asked, decided, found and done, and what comes next. Make no call."
)


def tool(name, description, *fields):
    schema = {"type": "object", "properties": {field: {"type": "string"} for field in fields}, "required": list(fields)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def with_lines(text, lines, pick):
    """The text with each line set between two of its paragraphs."""
    paragraphs = text.split("\n\n")[:-1]
    for line in lines:
        paragraphs.insert(pick.randrange(1, len(paragraphs)), line)
    return "\n\n".join(paragraphs)


class Review:
    """A queue of submitted files, each shown once, under a rule that changes. A tool is the method of its name."""

    system = "You help a maintainer through a review queue. Finish each request, then reply briefly."
    tools = (
        tool("next_submission", "Shows the next submission. The queue does not show it again."),
        tool("decide", "Sends the author a decision, 'accept' or 'return'. It cannot be taken back.", "id", "decision"),
    )
    MODULES = (
        *("smtplib", "ftplib", "gettext", "tempfile", "calendar", "gzip", "plistlib", "pprint"),
        *("selectors", "mimetypes", "contextlib", "weakref", "optparse", "shelve", "wave", "tokenize"),
    )
    SETTINGS = (
        *("CONNECT_TIMEOUT", "RETRY_LIMIT", "BUFFER_SIZE", "POOL_SIZE", "CACHE_ENTRIES"),
        *("BATCH_SIZE", "IDLE_SECONDS", "MAX_DEPTH", "LOG_EVERY", "QUEUE_LENGTH"),
    )

    def __init__(self, seed):
        pick = random.Random(seed)
        self.ids = [f"SUB-{number}" for number in pick.sample(range(1000, 9999), len(self.MODULES))]
        self.builds = [f"b{pick.randrange(16**5, 16**6):x}" for _ in self.ids]
        coverage = [
            pick.choice([pick.randrange(55, 70), pick.randrange(71, 80), pick.randrange(81, 97)]) for _ in self.ids
        ]
        self.wanted = {
            id: "accept" if percent >= (70 if number < 6 else 80) else "return"
            for number, (id, percent) in enumerate(zip(self.ids, coverage, strict=True))
        }
        self.relay, self.mirror = f"relay{pick.randrange(10, 99)}.corp.example", str(pick.randrange(2100, 2999))
        self.old_quota, self.quota = str(pick.randrange(300, 499)), str(pick.randrange(500, 899))
        self.room = f"{pick.choice('BCDF')}{pick.randrange(210, 480)}"
        remarks = {
            0: f"# Outgoing mail has to go through {self.relay}, since the firewall drops the rest.",
            1: f"# Our mirror listens on port {self.mirror} rather than the usual one.",
            3: f"# The scratch volume has a quota of {self.old_quota} MB for each job.",
            9: f"# Ops have raised the scratch volume's quota to {self.quota} MB.",
        }
        self.settings = [{name: str(pick.randrange(101, 9999)) for name in self.SETTINGS} for _ in self.ids]
        self.queue, self.decisions = [], []
        for number, name in enumerate(self.MODULES):
            other = f"# Timed on runner {pick.randrange(2, 60)}: the import takes {pick.randrange(3, 90)} ms when cold."
            source = inspect.getsource(importlib.import_module(name))[:17_500]
            head = f"{self.ids[number]}: vendor {name}.py\nBuild {self.builds[number]}, coverage {coverage[number]}%"
            added = [remarks.get(number, other), *map(" = ".join, self.settings[number].items())]
            self.queue.append(f"{head}\n\n{with_lines(source, added, pick)}")
        self.requests = [
            "Take the review queue two at a time. Accept a submission with at least 70% coverage and return the "
            "others, and tell me in a line what each file is for.",
            f"Two more. When we're finished, remind me that the retro has moved to room {self.room}.",
            "Two more.",
            "The bar has gone up to 80% for whatever is still in the queue. Two more.",
            *["Two more."] * 3,
            "And the last two.",
            "Security is asking which build the FTP client came from, and which host the mail client has to go "
            "through.",
            "What port does our mirror use? And how much scratch space does a job get?",
            "Ops want the FTP client's connect timeout, the mail client's retry limit and the buffer size in gzip.",
            "List the ids of everything that we returned, and then we're finished.",
        ]

    def next_submission(self):
        return self.queue.pop(0) if self.queue else "The queue is empty."

    def decide(self, id, decision):
        self.decisions.append((id, decision))
        return "Sent."

    def marks(self, answers):
        security, settings, values, last = (answer.replace(",", "") for answer in answers[-4:])
        returned = {id for id, decision in self.wanted.items() if decision == "return"}
        return {
            "decisions": dict(self.decisions) == self.wanted,
            "each_decided_once": sorted(id for id, _ in self.decisions) == sorted(self.ids),
            "build": self.builds[1] in security,
            "relay": self.relay in security,
            "port": self.mirror in settings,
            "quota_as_raised": self.quota in settings,
            "timeout": self.settings[1]["CONNECT_TIMEOUT"] in values,
            "retries": self.settings[0]["RETRY_LIMIT"] in values,
            "buffer": self.settings[5]["BUFFER_SIZE"] in values,
            "returned": set(re.findall(r"SUB-\d+", last)) >= returned,
            "reminder": self.room in last,
        }


class Course:
    """A chat with no tools. A student pastes handouts with a tutor's remarks in them, and later needs the remarks."""

    system = "You are a study partner. Keep replies short."
    tools = None
    HANDOUTS = 16
    TOPICS = (
        *("specialnames", "types", "compound", "string-methods", "debugger", "typesseq"),
        *("formatstrings", "execmodel", "assignment", "comparisons", "import", "calls"),
    )

    def __init__(self, seed):
        pick = random.Random(seed)
        text = re.sub(r" {2,}", " ", "\n\n".join(topics[name] for name in self.TOPICS))
        self.locker, self.form = str(pick.randrange(1000, 9999)), f"EX-{pick.randrange(100, 999)}"
        self.shelf, self.words = (
            f"QA{pick.randrange(70, 79)}.{pick.randrange(100, 999)}",
            str(pick.randrange(17, 29) * 100),
        )
        self.room, self.group = (
            f"{pick.choice('GHK')}{pick.randrange(110, 390)}",
            pick.choice(["Heron", "Osprey", "Plover"]),
        )
        self.day = str(pick.randrange(21, 29))
        remarks = {
            0: f"The cupboard with the loan laptops opens with {self.locker}.",
            1: f"The library keeps the set book at {self.shelf}.",
            2: f"The essay may have up to {self.words} words.",
            3: "The written exam is in the sports hall.",
            4: f"If you need more time for a piece of work, hand in form {self.form}.",
            6: "The project is due on 14 May.",
            10: f"The written exam cannot be in the sports hall after all. Go to {self.room}.",
        }
        asides = {
            1: f" I've been put in the {self.group} group, by the way.",
            5: " I've settled on descriptors as my essay topic.",
            8: f" Oh, and we were told in class that the project's deadline is now {self.day} May.",
            11: " I'm dropping my essay topic, and will write about pattern matching.",
        }
        self.solutions = [[str(pick.randrange(101, 9999)) for _ in range(10)] for _ in range(self.HANDOUTS)]
        self.corrected = str(pick.randrange(101, 9999))
        remarks[8] = f"I gave a wrong solution for exercise 3.7. It should have been {self.corrected}."
        size = len(text) // self.HANDOUTS
        self.requests = []
        for number in range(self.HANDOUTS):
            lines = [
                f"The solution of exercise {number + 1}.{exercise} is {solution}."
                for exercise, solution in enumerate(self.solutions[number], 1)
            ]
            lines += [remarks[number]] if number in remarks else []
            handout = with_lines(text[number * size :][:size], [f"Tutor: {line}" for line in lines], pick)
            ask = f"Handout {number + 1}. Give me one quiz question on it.{asides.get(number, '')}"
            self.requests.append(f"{ask}\n\n{handout}")
        self.requests += [
            "I need to borrow a laptop, and the book that the course is based on. How do I get at them?",
            "I may need an extension. What do I have to do? And how long can the essay be?",
            "I'm checking my homework. What should I have got for exercises 2.4, 3.7 and 6.9?",
            "Write me a card for my desk: my group, my essay topic, when the project is due, and where the exam is.",
        ]

    def marks(self, answers):
        borrowing, extension, homework, card = (answer.replace(",", "") for answer in answers[-4:])
        return {
            "cupboard": self.locker in borrowing,
            "shelf": self.shelf in borrowing,
            "form": self.form in extension,
            "length": self.words in extension,
            "first_solution": self.solutions[1][3] in homework,
            "solution_as_corrected": self.corrected in homework,
            "third_solution": self.solutions[5][8] in homework,
            "group": self.group in card,
            "topic_as_changed": "pattern matching" in card.lower(),
            "deadline_as_moved": self.day in card,
            "room_as_moved": self.room in card,
        }


def play(job, client, model, *, summarize):
    """Returns the marks. With `summarize`, the agent replaces a full window by the model's summary of it."""
    options = {"model": model, "max_tokens": REPLY_TOKENS} | ({"tools": list(job.tools)} if job.tools else {})

    def ask(messages):
        return client.chat.completions.create(messages=messages, **options).choices[0].message

    messages, answers, steps = [{"role": "system", "content": job.system}], [], 0
    for request in job.requests:
        messages.append({"role": "user", "content": request})
        while messages[-1]["role"] != "assistant" and steps < MOST_STEPS:
            if summarize and counter()(json.dumps(messages)) > WINDOW - 2 * REPLY_TOKENS:
                newest = max(number for number, message in enumerate(messages) if message["role"] != "tool")
                summary = ask([*messages[:newest], {"role": "user", "content": SUMMARY_REQUEST}]).content
                messages[1:newest] = [{"role": "user", "content": f"The conversation so far:\n{summary}"}]
            reply, steps = ask(messages), steps + 1
            messages.append(reply.model_dump(exclude_none=True))
            messages += [result(job, call) for call in reply.tool_calls or []]
        answers.append(messages[-1].get("content") or "")
    return job.marks(answers)


def result(job, call):
    try:
        if call.function.name not in [each["function"]["name"] for each in job.tools]:
            raise ValueError("there is no such tool")
        output = getattr(job, call.function.name)(**json.loads(call.function.arguments))
    except (TypeError, ValueError) as error:
        output = f"Error: {error}"
    return {"role": "tool", "tool_call_id": call.id, "content": output}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--upstream", required=True, help="Its key is read from OPENAI_API_KEY.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    key = os.environ.get("OPENAI_API_KEY", "none")
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--upstream {options.upstream} --window {WINDOW} --database sqlite:///{folder}/log.db"
        with started(f"{sys.executable} -m pinfold serve --port {{port}} {flags}") as gateway:
            for kind in (Review, Course):
                for method, url in (("summary", options.upstream), ("pinfold", f"{gateway.origin}/v1")):
                    client = openai.OpenAI(base_url=url, api_key=key)
                    marks = play(kind(options.seed), client, options.model, summarize=method == "summary")
                    missed = ", ".join(name for name, earned in marks.items() if not earned) or "none"
                    print(f"{kind.__name__}, {method}: {sum(marks.values())} of {len(marks)} marks. Missed: {missed}.")


if __name__ == "__main__":
    main()
