"""pydantic-ai: an agent reads more than its window holds. Reads OPENAI_API_KEY, OPENAI_BASE_URL and MODEL."""

import os

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import pinfold


def read_log(day: int) -> str:
    """Reads the backup log of one day, from 1 to 12."""
    failed = {7: 23}.get(day)
    return "\n".join(f"day {day} host-{n}: {'disk full' if n == failed else 'copied and checked'}" for n in range(60))


pins = [{"kind": "policy", "text": "Name the day and the host of every failure."}]
with pinfold.Gateway(pins=pins, window=4096) as gateway:  # a small window, to show the fold
    provider = OpenAIProvider(http_client=gateway.async_http_client())
    agent = Agent(OpenAIChatModel(os.getenv("MODEL", "gpt-5-mini"), provider=provider), tools=[read_log])
    print(agent.run_sync("Read each day's log. Which backups failed?").output)
