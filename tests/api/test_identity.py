import pytest

from pinfold.api.proxy.identity import conversation_id, user_id


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"x-pinfold-conversation": "mine", "thread-id": "t"}, "mine"),
        ({"session-id": "s", "thread-id": "t"}, "t"),
        ({"session_id": "s", "thread_id": "t"}, "t"),
        ({"x-session-id": "child", "x-parent-session-id": "parent"}, "parent"),
        ({"session-id": "s", "thread-id": "t", "x-codex-parent-thread-id": "p"}, "s"),
        ({"x-openwebui-chat-id": "chat"}, "chat"),
        ({"session_id": "pi", "x-session-affinity": "pi", "x-client-request-id": "r"}, "pi"),
        ({"x-claude-code-session-id": "s"}, "s"),
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, "s"),
        ({"x-pinfold-conversation": " ", "thread-id": " t "}, "t"),
    ],
)
def test_the_narrowest_id_names_the_conversation_but_a_sub_agent_joins_its_session(headers, expected):
    assert conversation_id(headers, {"session_id": "body"}) == expected


def test_the_body_names_the_conversation_where_no_header_does():
    assert conversation_id({}, {"session_id": "body"}) == "body"


def test_a_cache_key_or_a_request_id_names_no_conversation():
    assert conversation_id({"x-client-request-id": "r"}, {"prompt_cache_key": "our-app"}) is None


def test_headers_name_the_user_before_the_body_does():
    body = {"safety_identifier": "safe", "user": "old"}
    assert user_id({"x-pinfold-user": "mine", "x-openwebui-user-id": "web"}, body) == "mine"
    assert user_id({"x-openwebui-user-id": "web"}, body) == "web"
    assert user_id({}, body) == "safe"
    assert user_id({}, {"user": "old"}) == "old"


def test_only_text_names_a_user():
    assert user_id({}, {"user": {"name": "x"}, "safety_identifier": ""}) is None
    assert user_id({}, {"user": "half \ud83d"}).encode()
