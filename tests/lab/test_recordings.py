import json

import pytest

from pinfold.lab.offline.recordings import read
from tests.support.rig import say, user
from tests.support.runs import parser

MESSAGES = [{"role": "system", "content": "Be brief."}, user("Héllo\u2028there"), say("Hi.")]
LINES = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]


def from_file(tmp_path, content):
    path = tmp_path / "chat.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read([path], parser)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(MESSAGES),
        json.dumps({"messages": MESSAGES, "model": "m"}, indent=2),
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    ],
)
def test_every_form_gives_the_same_conversation(tmp_path, content):
    (found,) = from_file(tmp_path, content)
    assert [message.text for message in found.messages] == ["Héllo\u2028there", "Hi."]
    assert found.frame.strip() == "Be brief."


def test_a_file_may_hold_a_conversation_a_line_with_its_tools(tmp_path):
    tools = [{"type": "function", "function": {"name": "shell"}}]
    plain, equipped = from_file(
        tmp_path, "\n".join(json.dumps({"messages": MESSAGES, "tools": t}) for t in (None, tools))
    )
    assert equipped.name.endswith("chat.json#2")
    assert equipped.frame_tokens > plain.frame_tokens


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (f"{LINES[0]}\n{LINES[1][:9]}", "line 2"),
        (json.dumps(MESSAGES).encode("utf-16"), "not UTF-8"),
        (f'{LINES[0]}\n{{"text": "x"}}', "line 2: there is no `role`"),
        (f'{LINES[0]}\n\n{LINES[1]}\n{{"role": "asistant"}}\n{LINES[2]}', "line 4: 'asistant' is not a role"),
        (json.dumps({"messages": [*MESSAGES, {"role": "User"}]}, indent=1), "line 16: 'User' is not a role"),
        ('{"messages": [{"role": "user", "content": 7}]}', r"messages\[0\]"),
        ('{"messages": 7}', "messages"),
        (json.dumps(MESSAGES[:2]), "no assistant reply"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=rf"chat\.json.*{cause}"):
        from_file(tmp_path, content)


OUTPUT = "compiled unit 7\n" * 200
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
CALL = {"name": "shell", "arguments": '{"command":"make"}'}
AS_CHAT = {
    "tools": [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}],
    "messages": [
        MESSAGES[0],
        user("Build it."),
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c1", "content": OUTPUT},
        say("Built."),
    ],
}
USE = {"type": "tool_use", "id": "c1", "name": "shell", "input": {"command": "make"}}
AS_MESSAGES = {
    "system": "Be brief.",
    "tools": [{"name": "shell", "input_schema": SCHEMA}],
    "messages": [
        user("Build it."),
        say([USE]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": OUTPUT}]),
        say([{"type": "text", "text": "Built."}]),
    ],
}
AS_RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", "name": "shell", "parameters": SCHEMA}],
    "input": [
        user("Build it."),
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "function_call_output", "call_id": "c1", "output": OUTPUT},
        say([{"type": "output_text", "text": "Built."}]),
    ],
}


@pytest.mark.parametrize(("body", "field"), [(AS_MESSAGES, "messages"), (AS_RESPONSES, "input")])
def test_a_recording_has_one_size_in_every_api(tmp_path, body, field):
    (chat,) = from_file(tmp_path, json.dumps(AS_CHAT))
    (whole,) = from_file(tmp_path, json.dumps(body))
    assert whole.sizes == pytest.approx(chat.sizes, abs=5)
    for bare in (json.dumps(body[field]), "\n".join(map(json.dumps, body[field]))):
        (found,) = from_file(tmp_path, bare)
        assert [(m.role, m.text, m.tokens) for m in found.messages] == [
            (m.role, m.text, m.tokens) for m in chat.messages
        ]


def test_a_damaged_recording_in_another_api_is_refused_by_its_field(tmp_path):
    with pytest.raises(ValueError, match=r"chat\.json.*messages\[4\]"):
        from_file(tmp_path, json.dumps(AS_MESSAGES | {"messages": [*AS_MESSAGES["messages"], 7]}))
