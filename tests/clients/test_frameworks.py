import asyncio

import agents
import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

from pinfold.lab.scripted import MODEL, calling
from tests.support.errand import ANSWER, TASK, Errand
from tests.support.rig import build_log, user

pytestmark = pytest.mark.slow

agents.set_tracing_disabled(True)


def read_log(part: int) -> str:
    """Reads one part of the build log."""
    return build_log(part, 20)


def run_agent(rig, tools, model=agents.OpenAIResponsesModel, stream=False, **options):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{rig.origin}/v1", api_key="none", max_retries=0) as client:
            agent = agents.Agent("builder", instructions="You fix builds.", model=model(MODEL, client), tools=tools)
            if not stream:
                return await agents.Runner.run(agent, TASK, max_turns=50, **options)
            result = agents.Runner.run_streamed(agent, TASK, max_turns=50, **options)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


@pytest.mark.parametrize(
    "options",
    [{}, {"stream": True, "auto_previous_response_id": True}, {"model": agents.OpenAIChatCompletionsModel}],
    ids=["responses", "responses-streamed-and-chained", "chat"],
)
def test_the_agents_sdk_finishes_a_run_of_several_windows(serve, options):
    errand = Errand(rig := serve(), "read_log", lambda step: {"part": step})
    assert run_agent(rig, [agents.function_tool(read_log)], **options) == ANSWER
    errand.check()


def test_the_agents_sdk_runs_its_shell_and_patch_tools(rig):
    class Editor:
        def create_file(self, operation):
            return f"made {operation.path}"

    shell = agents.ShellTool(executor=lambda request: f"ran {request.data.action.commands[0]}")
    patch = calling("apply_patch", type="create_file", path="a.txt", diff="+a\n")
    rig.backend.queue.extend([calling("shell", commands=["ls"]), patch, ANSWER])
    assert run_agent(rig, [shell, agents.ApplyPatchTool(editor=Editor())], stream=True) == ANSWER
    assert "ran ls" in rig.backend.received[-1].text and "made a.txt" in rig.backend.received[-1].text


@pytest.mark.parametrize(
    "options",
    [
        {"streaming": True},
        {"use_responses_api": True, "streaming": True, "store": False},
        {"use_responses_api": True, "use_previous_response_id": True},
    ],
    ids=["chat-streamed", "responses-streamed", "responses-chained"],
)
def test_langchain_finishes_a_run_of_several_windows(serve, options):
    errand = Errand(rig := serve(), "read_log", lambda step: {"part": step})
    model = ChatOpenAI(model=MODEL, base_url=f"{rig.origin}/v1", api_key="none", max_retries=0, **options)
    with tracing_context(enabled=False):
        agent = create_agent(model, [read_log], system_prompt="You fix builds.")
        state = agent.invoke({"messages": [user(TASK)]}, {"recursion_limit": 100})
    assert state["messages"][-1].text == ANSWER
    errand.check()
