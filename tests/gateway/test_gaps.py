"""What the gateway left out of a text is never written back."""

import pytest

from pinfold.lab.scripted import calling
from tests.support.audit import assert_clean
from tests.support.hidden import result_of
from tests.support.rig import together

SOURCE = "".join(f"def rate_{n}(x):\n    y = x * {n} + 17\n    return round(y / 7, 2)\n\n" for n in range(400))
COPIES = {
    "as shown": lambda shown: shown,
    "without its heading": lambda shown: shown.partition("\n")[2],
    "with gaps as comments": lambda shown: shown.replace("[pinfold: ", "# [pinfold: "),
    "without its markers": lambda shown: "\n".join(line for line in shown.split("\n") if "[pinfold: " not in line),
}


@pytest.fixture
def reader(rig):
    """An agent that has read a large file, and the part of it that the model was shown."""
    agent = rig.agent()
    agent.step(SOURCE, calling("shell", command="cat rates.py"))
    shown = agent.send("Read.").calls[0].messages[-1].text
    assert len(shown) < len(SOURCE) / 2
    return agent, shown


def saving(text):
    return calling("shell", command=f"cat > rates.py <<'END'\n{text}\nEND")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("copy", COPIES)
def test_a_call_that_saves_a_shrunk_file_is_stopped_and_the_model_gets_what_it_lacked(rig, reader, copy, stream):
    agent, shown = reader
    save, edit = saving(COPIES[copy](shown)), calling("shell", command="sed -i s/17/18/ rates.py")
    exchange = agent.send(save, edit, stream=stream)
    assert [call["function"] for call in exchange.message["tool_calls"]] == [edit["tool_calls"][0]["function"]]
    told = result_of(exchange, save)
    assert "not run" in told and "readChunk" in told
    assert any(line in told and line not in shown for line in SOURCE.split("\n"))
    assert len(agent.events("reply.marker_copied")) == 1
    assert_clean(rig, agent.id)


def test_a_model_that_insists_ends_in_an_explanation_and_takes_its_other_calls_along(reader):
    agent, shown = reader
    part = "\n".join(shown.split("\n")[:12])
    message = agent.send(*(together(saving(part), calling("shell", command="git commit -a")) for _ in range(8))).message
    assert "tool_calls" not in message and "shown only in part" in message["content"]


@pytest.mark.parametrize("text", [SOURCE[:2000], "assert '[pinfold: m90:4-9 omitted]' in prompt"], ids=["part", "test"])
def test_a_call_with_no_gap_of_this_conversation_passes(reader, text):
    exchange = reader[0].send(saving(text))
    assert len(exchange.calls) == 1 and exchange.message["tool_calls"]
