"""OpenAI's SDK: a chat that never outgrows its window. Reads OPENAI_API_KEY, OPENAI_BASE_URL and MODEL."""

import os
import sys

from openai import OpenAI

import pinfold

with pinfold.Gateway(pins=[{"kind": "policy", "text": "Never quote a price without its currency."}]) as gateway:
    client = OpenAI(http_client=gateway.http_client())
    messages = []  # sent whole every time: pinfold folds what does not fit
    print("Type a message, or Ctrl-D to end.")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        with client.chat.completions.stream(model=os.getenv("MODEL", "gpt-5-mini"), messages=messages) as stream:
            for event in stream:
                if event.type == "content.delta":
                    print(event.delta, end="", flush=True)
            messages.append({"role": "assistant", "content": stream.get_final_completion().choices[0].message.content})
        print()
