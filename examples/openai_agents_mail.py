"""The OpenAI Agents SDK: a mail agent that must ask before it deletes. Reads OPENAI_API_KEY, OPENAI_BASE_URL and MODEL.

pinfold holds each call to `delete_mail`, and asks in the reply. A plain yes as the next message lets that call through.
"""

import asyncio
import os
import sys

from agents import Agent, Runner, function_tool, set_default_openai_client
from openai import AsyncOpenAI

import pinfold

inbox = {1: "Your invoice for March", 2: "You have won a cruise!", 3: "Minutes of Monday's meeting"}


@function_tool
def list_mail() -> dict[int, str]:
    """Lists the subjects in the inbox, by number."""
    return inbox


@function_tool
def delete_mail(number: int) -> str:
    """Deletes one mail."""
    print(f"Deleted: {inbox.pop(number)}")
    return "Deleted."


async def main() -> None:
    rule = {"kind": "policy", "text": "Deleting mail needs my yes.", "guard": {"tool": "delete_*", "action": "confirm"}}
    async with pinfold.Gateway(pins=[rule]) as gateway:
        set_default_openai_client(AsyncOpenAI(http_client=gateway.async_http_client()), use_for_tracing=False)
        model = os.getenv("MODEL", "gpt-5-mini")
        agent = Agent("mail", instructions="You look after the inbox.", model=model, tools=[list_mail, delete_mail])
        history = []
        print("Try: Delete the spam. Ctrl-D ends.")
        for line in sys.stdin:
            result = await Runner.run(agent, [*history, {"role": "user", "content": line.strip()}])
            history = result.to_input_list()
            print(result.final_output)


asyncio.run(main())
