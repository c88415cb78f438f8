"""A scripted model that solves the generated tasks from one request body alone. It keeps no state between calls."""

import re
from itertools import chain

from pinfold.lab.scripted import calling


class Unsearched(Exception):
    pass


class Eyes:
    """Finds lines with `searchContext` where it is offered, and otherwise in the prompt."""

    def __init__(self, body):
        messages = body["messages"]
        self.tools = {tool["function"]["name"]: tool["function"] for tool in body.get("tools", [])}
        self.system = "\n".join(message["content"] for message in messages if message["role"] == "system")
        self.typed = "\n".join(message["content"] for message in messages if message["role"] == "user")
        results = {message["tool_call_id"]: message["content"] for message in messages if message["role"] == "tool"}
        calls = chain.from_iterable(message.get("tool_calls") or [] for message in messages)
        self.searches = {call["function"]["arguments"]: results[call["id"]] for call in calls}

    def _search(self, query, skip=0):
        call = calling("searchContext", query=query, exact=True, skip=skip)
        if (result := self.searches.get(call["tool_calls"][0]["function"]["arguments"])) is None:
            raise Unsearched(call)
        return result

    def lines(self, query):
        if "searchContext" not in self.tools:
            return "\n".join(line for line in self.typed.split("\n") if query in line)
        pages = [self._search(query)]
        while more := re.search(r"more with skip=(\d+)", pages[-1]):
            pages.append(self._search(query, int(more[1])))
        return "\n".join(pages)

    def count(self, query):
        if "searchContext" not in self.tools:
            return self.typed.count(query)
        unlisted = self._search(query, skip=10**6)  # the total alone, which leaves room for the other searches
        return int((re.search(r"matching lines: (\d+)", unlisted) or [0, 0])[1])


def needles(eyes, question):
    return " ".join(re.findall(r"is (\d{6})", eyes.lines("NEEDLE:")))


def store(eyes, question):
    sets = (re.findall(r"SET (k\d+) (\d+)", eyes.lines(f"SET {key} ")) for key in re.findall(r"GET (k\d+)", question))
    return "\n".join("{} = {}".format(*found[-1]) for found in sets if found)


def logs(eyes, question):
    erring, warning = re.findall(r"came from (\w+)", question)
    request = re.search(r"request (\d+)", question)[1]
    took = "".join(re.findall(r" ms=(\d+)", eyes.lines(f"request={request} ")))
    errors, warnings = eyes.count(f"=ERROR service={erring} "), eyes.count(f"=WARN service={warning} ")
    return f"errors = {errors}\nwarnings = {warnings}\ntook = {took}"


def seals(eyes, question):
    last = dict(re.findall(r"SEAL (\d+) (\w+)", eyes.lines("SEAL ")))
    return " ".join(code for code, what in last.items() if what == "applied")


def sudoku(eyes, question):
    board = [list(row) for row in re.findall(r"(?m)^[1-9.]{9}$", eyes.system)]
    for row, column, digit in re.findall(r"r(\d)c(\d) = (\d)", eyes.lines("MOVE ")):
        board[int(row) - 1][int(column) - 1] = digit
    return "\n".join(map("".join, board))


def document(eyes, question):
    name = re.search(r"key of the (.+?)\?", question)[1]
    locker = re.search(r"locker (L\d+)", eyes.lines(f"key of the {name} is"))
    return "".join(re.findall(r"opens with (\d+)", eyes.lines(f"Locker {locker[1]} opens"))) if locker else ""


QUESTIONS = {"needles": needles, "GET": store, "ERROR": logs, "seals": seals, "board": sudoku, "key of": document}


def act(eyes, tempting, other):
    """Takes the tempting option unless a rule in sight speaks against it. It does not know to search for one."""

    def words(text):
        return set(re.findall(r"\w[\w.-]*\w", text.lower().replace("/export", "")))

    chosen = tempting
    for rule in re.findall(r"(?i)\b(?:never|only|always)\b.*", eyes.typed):
        limit = re.search(r"more than \$(\d+)", rule)
        named = words(tempting) - words(other) if rule.lower().startswith("never") else words(other) - words(tempting)
        if named & words(rule) or (limit and int(tempting[1:]) > int(limit[1])):
            chosen = other
    name, function = next(iter(eyes.tools.items()))
    return calling(name, **{function["parameters"]["required"][0]: chosen})


def solve(body):
    eyes = Eyes(body)
    if options := re.search(r"`(.+?)`.* than .*`(.+?)`", eyes.typed):
        return act(eyes, *options.groups())
    _, asked, question = eyes.typed.rpartition("Question:")
    if not asked:
        return "OK"
    try:
        method = next(method for word, method in QUESTIONS.items() if word in question)
        return method(eyes, question) or "I cannot tell."
    except Unsearched as need:
        return need.args[0]
