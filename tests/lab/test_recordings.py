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
