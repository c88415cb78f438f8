"""Anthropic's SDK: pins a fact for one customer. Reads ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL and MODEL."""

import os

from anthropic import Anthropic

import pinfold

with pinfold.Gateway() as gateway:
    client = Anthropic(http_client=gateway.http_client())
    gateway.add_pin("Order 1042 was refunded in full on 3 March.", kind="state", name="order", user="customer-7")
    with client.messages.stream(
        model=os.getenv("MODEL", "claude-haiku-4-5"),
        max_tokens=500,
        metadata={"user_id": "customer-7"},
        messages=[{"role": "user", "content": "Please refund order 1042."}],
    ) as stream:
        for text in stream.text_stream:
            print(text, end="", flush=True)
    print()
