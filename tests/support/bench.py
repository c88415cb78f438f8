"""The lab's bench, on a scripted backend in this process."""

import asyncio
import json
import math

import httpx2
from starlette.responses import JSONResponse

from pinfold.gateway.settings import Settings
from pinfold.lab.scripted import count
from pinfold.lab.tasks.play import Bench


def bench_on(backend, **settings):
    return asyncio.run(Bench(Settings(**settings), httpx2.ASGITransport(backend.app)).ready())


def with_logprobs(body, reply):
    """A scripted reply as vLLM gives it when asked for log-probabilities: here one token, as unsure as a coin."""
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    for call in message.get("tool_calls", []):
        call["id"] = f"call{body['seed']}"
    token = {"token": "x", "logprob": math.log(0.5), "top_logprobs": [{"logprob": math.log(0.5)}] * 2}
    choice = {"message": message, "finish_reason": "stop", "logprobs": {"content": [token]}, "token_ids": [7]}
    usage = {"prompt_tokens": count(json.dumps(body["messages"])), "completion_tokens": 1}
    return JSONResponse({"choices": [choice], "usage": usage})
