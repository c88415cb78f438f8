"""What the turn loop needs from a backend's API. Prompts come in, and replies go out, in the chat format."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from pinfold.backends.server import Backend, Headers
from pinfold.core.json import Json
from pinfold.wire.body import Payload
from pinfold.wire.chat.reply import Reply


class Upstream(ABC):
    """One API of one backend. Its calls raise UpstreamError for a refusal, and ApiError for any other failure."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abstractmethod
    def encode(self, chat: Payload) -> Payload:
        """The bytes to send for a chat request. These are what is verified and logged."""

    @abstractmethod
    async def complete(self, body: bytes, headers: Headers) -> Reply:
        """Sends an encoded request that does not stream."""

    @abstractmethod
    def stream(self, body: bytes, headers: Headers) -> AbstractAsyncContextManager[AsyncIterator[Json]]:
        """Enters once the backend has accepted an encoded request, and gives its reply as chat chunks."""
