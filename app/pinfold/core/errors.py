"""The errors that a client or a model is told of. A client's are in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, retry_after: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers: Mapping[str, str] = {"retry-after": retry_after} if retry_after else {}

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class UpstreamError(ApiError):
    """The backend's own refusal, which reaches the client with its status and all the fields of its body."""

    def __init__(self, status: int, payload: Any, headers: Mapping[str, str] | None = None) -> None:
        if isinstance(payload, list) and payload:  # Gemini's errors come in a list
            payload = payload[0]
        self.payload: dict[str, Any] = payload if isinstance(payload, dict) else {}
        error = payload.get("error", payload) if isinstance(payload, dict) else payload
        self.error = error if isinstance(error, dict) and isinstance(error.get("message"), str) else None
        message = self.error["message"] if self.error else str(error)[:2000] or f"The backend answered {status}."
        super().__init__(status, "upstream_error", message)
        self.headers = headers or {}

    @property
    def text(self) -> str:
        """All that the backend said, since the cause may be in a code or a field beside the message."""
        return str(self.error or self.message)

    def body(self) -> dict[str, Any]:
        return self.payload | ({"error": self.error} if self.error else super().body())


class ToolError(Exception):
    """A proxy tool's refusal, which the model gets as `{"error": ...}`."""


class EmbeddingFailed(Exception):
    """An embedder gave no vectors. The message is for the operator's log, so it quotes nothing from a conversation."""


class Unavailable(Exception):
    """The database cannot be used now. The message holds no data and no password."""

    is_disk_full = False
