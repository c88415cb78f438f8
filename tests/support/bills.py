"""Works out bills from what the scripted backend received, without the gateway's arithmetic."""

from pinfold.lab.scripted import MODEL

PRICES = {MODEL: {"input": 3.0, "cached": 0.3, "cache_write": 3.75, "output": 15.0}}


def input_bill(calls):
    """For calls in the order that the backend got them. It caches as vLLM does, and reports no writes."""
    total = 0
    for number, call in enumerate(calls):
        cached = max((call.shared_tokens(earlier) for earlier in calls[max(number - 4, 0) : number]), default=0)
        total += 0.3 * cached + 3.0 * (call.tokens - cached)
    return total / 10**6


def total(rig, **query):
    return rig.api("GET", "/report", **query)["total"]


def input_cost(line, name="cost"):
    return line[name] - 15.0 * line["tokens_output"] / 10**6
