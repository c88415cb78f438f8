"""LangChain: a guard caps a tool's argument. Reads OPENAI_API_KEY, OPENAI_BASE_URL and MODEL."""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import pinfold


def refund(order: int, amount: float) -> str:
    """Refunds an amount, in euros, on an order."""
    print(f"Refunded {amount:g} euros on order {order}.")
    return "Done."


with pinfold.Gateway() as gateway:
    limit = {"tool": "refund", "allow": {"properties": {"amount": {"maximum": 200}}}}
    gateway.add_pin("A refund is at most 200 euros.", guard=limit)
    model = ChatOpenAI(
        model=os.getenv("MODEL", "gpt-5-mini"),
        http_client=gateway.http_client(),
        http_async_client=gateway.async_http_client(),  # without it, `ainvoke` would go round pinfold
    )
    state = create_agent(model, [refund]).invoke({"messages": ["Refund 900 euros on order 1042."]})
    print(state["messages"][-1].text)
