import json

import pytest
from starlette.responses import JSONResponse

from pinfold.backends import tokens
from pinfold.backends.refusals import Overflow, output_cap, overflow
from pinfold.core.errors import UpstreamError

LLAMACPP = {"message": "request (9 tokens) exceeds the available context size", "n_prompt_tokens": 5000, "n_ctx": 4096}


@pytest.mark.parametrize(
    ("payload", "meaning"),
    [
        (
            {"object": "error", "message": "This model's maximum context length is 4096 tokens. However"},
            Overflow(4096, None),
        ),
        (
            {"error": {"message": "You passed 5000 input tokens, but the context length is only 4096"}},
            Overflow(4096, None),
        ),
        ({"error": {"message": "The prompt is longer than the maximum model length of 4096."}}, Overflow(4096, None)),
        ({"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large: 9000."}}, Overflow(None, None)),
        ({"error": LLAMACPP}, Overflow(4096, 5000)),
        ({"error": "the prompt is longer than the context length"}, Overflow(None, None)),
        ({"error": {"message": "prompt is too long: 5000 tokens > 4096 maximum"}}, Overflow(4096, None)),
        ({"error": {"message": "`max_tokens` exceed context limit: 4000 + 200 > 4096"}}, Overflow(4096, None)),
        (
            [
                {
                    "error": {
                        "message": "The input token count (5000) exceeds the maximum number of tokens allowed (4096)."
                    }
                }
            ],
            Overflow(4096, None),
        ),
        (
            {"message": "The input (5000 tokens) is longer than the model's context length (4096 tokens)."},
            Overflow(4096, None),
        ),
        ({"error": {"message": "max_tokens is too large: 9000. This model supports at most 4096."}}, None),
        ({"error": {"message": "Please reduce the length of the messages or completion."}}, Overflow(None, None)),
        ({"error": {"message": "Your request exceeded model token limit: 262144"}}, Overflow(262144, None)),
        ({"error": {"message": "invalid params, context window exceeds limit (2013)"}}, Overflow(None, None)),
        ({"error": {"message": "prompt token count of 70000 exceeds the limit of 64000"}}, Overflow(64000, None)),
        ({"error": "prompt too long; exceeded max context length by 900 tokens"}, Overflow(None, None)),
        ({"error": {"message": "The number of tools exceeds the limit of 128"}}, None),
        ({"error": {"message": "temperature must be at most 2"}}, None),
    ],
)
def test_each_backends_way_of_saying_too_long_is_understood(payload, meaning):
    assert overflow(UpstreamError(400, payload)) == meaning


@pytest.mark.parametrize(
    ("message", "cap"),
    [
        ("Bad `max_tokens`: it must be at most `2048`, which is less than the maximum context length", 2048),
        ("Too large: it must be at most `2048`, which is less than the maximum context length of 8192.", 2048),
        ("max_tokens is too large: 4000. This model supports at most 2048 completion tokens.", 2048),
        ("max_tokens: 4000 > 3072, which is the maximum allowed number of output tokens for m-3-20241022", 3072),
        ("Error code: 400 - the valid range of max_tokens is [1, 2,048]", 2048),
        ("'max_tokens' is too large for this model, which writes 1024.", 1024),
        ("'max_tokens' is too large: 4000. The maximum context length is 4096 tokens, and you sent 2900.", None),
        ("The maximum context length is 4096 tokens. With 2900 of input, max_tokens must be at most 1196.", None),
        ("max_tokens and 2900 input tokens pass the maximum context length.", None),
        ("The prompt is too long: it may have at most 6000 tokens.", None),
        ("`max_tokens` exceed context limit: 2900 + 4000 > 4096", None),
        ("Error code: 400 - max_tokens is not supported.", None),
    ],
)
def test_an_output_cap_is_told_from_an_overflow_by_its_figures(message, cap):
    sent = json.dumps({"max_tokens": 4000, "messages": [{"role": "user", "content": "word " * 2400}]}).encode()
    assert output_cap(UpstreamError(400, {"error": {"message": message}}), sent) == cap


def test_an_output_cap_that_reads_like_an_overflow_costs_no_history(serve):
    refusal = {"message": "`max_tokens`: it must be at most `200`, which is less than the maximum context length"}
    agent = serve().agent()  # a gateway of its own, since it remembers the cap
    agent.work(4)
    exchange = agent.send(JSONResponse({"error": refusal}, 400), "Done.")
    first, second = (call.body for call in exchange.calls)
    assert exchange.message["content"] == "Done." and second == first | {"max_tokens": 200}


def test_without_its_vocabulary_the_counter_estimates_from_bytes_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(tokens, "VOCABULARY", "one that does not exist")
    count = tokens.TokenCounter()
    count.settle(30)
    assert 200 < count("some plain words " * 60) < 400
    assert count("<|endoftext|> \ud83d") > 0
    assert caplog.text.count("estimated from bytes") == 1
