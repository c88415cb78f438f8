"""`searchContext` and `readChunk`."""

from pinfold.policies.policy import Tool

RETRIEVAL: tuple[Tool, ...] = ()
