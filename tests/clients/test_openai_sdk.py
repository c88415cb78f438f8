import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from pinfold.lab.scripted import MODEL, calling
from tests.support.rig import together, user


class Verdict(BaseModel):
    green: bool


@pytest.mark.parametrize("stream", [False, True])
def test_chat_replies_that_the_gateway_rewrote_have_the_sdks_types(rig, stream):
    agent = rig.agent()
    agent.pin("Send no mail.", guard={"tool": "mail", "allow": False})
    agent.work(12)
    search, shell, mail = calling("searchContext", query="unit"), calling("shell", command="ls"), calling("mail")
    fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for replies in ([shell], [search, "Found."], [together(search, shell)], [mail, shell], [mail] * 8):
        exchange = agent.send(*replies, **fields)
        assert exchange.message and b"searchContext" not in exchange.response.content
        for value in exchange.chunks if stream else [exchange.response.json()]:
            (ChatCompletionChunk if stream else ChatCompletion).model_validate(value, strict=True)


def test_structured_output_parses_on_both_apis(rig):
    rig.backend.script = lambda _: '{"green": true}'
    client = rig.sdk()
    chat = client.chat.completions.parse(model=MODEL, messages=[user("Well?")], response_format=Verdict)
    with client.responses.stream(model=MODEL, input="Well?", text_format=Verdict) as stream:
        response = stream.get_final_response()
    assert chat.choices[0].message.parsed == response.output_parsed == Verdict(green=True)
    first, second = (call.body["response_format"] for call in rig.backend.received)
    assert first == second
