"""The APIs that the gateway speaks."""

from collections.abc import Mapping

from pinfold.wire.api import Api
from pinfold.wire.chat.upstream import CHAT_API
from pinfold.wire.messages.upstream import MESSAGES_API
from pinfold.wire.responses.upstream import RESPONSES_API

APIS: Mapping[str, Api] = {api.name: api for api in (CHAT_API, MESSAGES_API, RESPONSES_API)}


def api_by_headers(headers: Mapping[str, str]) -> Api:
    """The API whose required headers these include. Chat stands for those that require none."""
    marked = (api for api in APIS.values() if api.required_headers)
    return next((api for api in marked if api.required_headers.keys() <= headers.keys()), CHAT_API)
