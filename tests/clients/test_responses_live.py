"""The Responses API in front of llama.cpp. The model proves the protocol, not quality."""

import json

import pytest

from tests.support.llama import Llama
from tests.support.responses import valid_response, valid_stream

pytestmark = pytest.mark.live

COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
COLOUR["additionalProperties"] = False


def test_llama_cpp_takes_translated_requests_and_its_replies_have_the_sdks_types(serve):
    with Llama(window=1024) as llama:
        responses = serve(upstream=llama.url).sdk().responses

        def create(**request):
            return responses.create(model=llama.model, instructions="Be brief.", temperature=0, **request)

        story = valid_stream(
            [e.to_dict() for e in create(input="Tell a story.", max_output_tokens=4, top_logprobs=2, stream=True)]
        )
        assert story["incomplete_details"] == {"reason": "max_output_tokens"} and story["usage"]["output_tokens"] == 4
        assert len(story["output"][0]["content"][0]["logprobs"][0]["top_logprobs"]) == 2

        form = {"type": "json_schema", "name": "colour", "schema": COLOUR}
        chosen = create(
            input="Name a colour.", previous_response_id=story["id"], text={"format": form}, max_output_tokens=60
        )
        assert json.loads(chosen.output_text)["colour"] in ("red", "blue")
        assert valid_response(chosen.to_dict())["usage"]["input_tokens_details"]["cached_tokens"] > 0

        history = [
            {"role": "user", "content": "Paint it."},
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Red will do."}]},
            {"type": "custom_tool_call", "call_id": "call_1", "name": "paint", "input": "red"},
            {"type": "custom_tool_call_output", "call_id": "call_1", "output": "Painted."},
            {"role": "developer", "content": "Say what you did."},
        ]
        assert valid_response(
            create(input=history, tools=[{"type": "custom", "name": "paint"}], max_output_tokens=8).to_dict()
        )["output"]
