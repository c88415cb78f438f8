"""What a client's request is translated for."""

from typing import Literal, NamedTuple

Api = Literal["chat", "messages", "responses"]
UpstreamApi = Literal["chat", "messages", "responses", "client"]
"""A backend's setting, where `client` stands for whichever API the client spoke."""


class Target(NamedTuple):
    """The backend that will get a request. Its own API's parts are kept as they are, and another's are translated."""

    api: Api = "chat"
    keeps_breakpoints: bool = False
    """Whether it reads `cache_control`, as Anthropic does and some chat services do."""
    drops_hosted_tools: bool = False
    """Whether a tool that it cannot run is left out instead of refused."""


CHAT = Target()
