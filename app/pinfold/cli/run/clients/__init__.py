"""The clients that `pinfold run` knows. To add one, write its module and list it here."""

from pathlib import Path

from pinfold.cli.run.clients import aider, base, claude_code, codex, plugins, qwen_code
from pinfold.cli.run.clients.base import Client

CLIENTS = (claude_code.CLIENT, codex.CLIENT, plugins.OPENCODE, plugins.PI, qwen_code.CLIENT, aider.CLIENT)


def client_for(word: str) -> tuple[Client, str]:
    """The client that a word names, and the program to run. The word may be the program's path."""
    for client in CLIENTS:
        if word == client.name:
            return client, client.program
        if Path(word).name.removesuffix(".exe").removesuffix(".cmd") == client.program:
            return client, word
    return base.OTHER, word
