import pytest

from pinfold.backends import tokens
from pinfold.backends.faults import Overflow, overflow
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
        ({"error": {"message": "temperature must be at most 2"}}, None),
    ],
)
def test_each_backends_way_of_saying_too_long_is_understood(payload, meaning):
    assert overflow(UpstreamError(400, payload)) == meaning


def test_without_its_vocabulary_the_counter_estimates_from_bytes_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(tokens, "VOCABULARY", "one that does not exist")
    count = tokens.Counter()
    count.settle(30)
    assert 200 < count("some plain words " * 60) < 400
    assert count("<|endoftext|> \ud83d") > 0
    assert caplog.text.count("estimated from bytes") == 1
