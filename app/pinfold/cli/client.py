"""The management API, for commands that talk to a running gateway."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx2

from pinfold.backends.connections import trusted_certificates
from pinfold.cli.options import DEFAULT_URL, fail, setting_up
from pinfold.gateway.admin_key import stored_key
from pinfold.gateway.settings import user_settings


def segment(name: str) -> str:
    """An id as one part of a path. Its dots are escaped too, or `..` would name the path above."""
    if not name:
        fail("An id cannot be empty.")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def _own_key(origin: str) -> str | None:
    """The user's admin key. One that this machine made is never sent to another."""
    with setting_up():
        configured = user_settings().admin_key
    if configured:
        return configured.get_secret_value()
    with suppress(httpx2.InvalidURL):
        return stored_key() if httpx2.URL(origin).host in ("127.0.0.1", "::1", "localhost") else None
    return None


class Client:
    """Every failure stops the command with one line that names the cause."""

    def __init__(self, url: str, key: str | None) -> None:
        self.origin = url.rstrip("/").removesuffix("/v1")
        if not self.origin.startswith(("http://", "https://")):
            fail(f"--url must start with http:// or https://, as in {DEFAULT_URL}.")
        headers = {b"authorization": f"Bearer {key.strip()}".encode()} if key else {}
        # No proxy variable applies, but SSL_CERT_FILE does. An audit or a slow model may take any time to answer.
        self.http = httpx2.Client(
            headers=headers, timeout=httpx2.Timeout(None, connect=10), verify=trusted_certificates(), trust_env=False
        )
        if not key and (own := _own_key(self.origin)):
            self.manage_with(own)

    def manage_with(self, key: str) -> None:
        """Sends this key with management requests only, as one on a model call would keep the backend's from it."""

        def add_key(request: httpx2.Request) -> httpx2.Request:
            if "/api/v1/" in request.url.path:
                request.headers["authorization"] = f"Bearer {key}"
            return request

        self.http.auth = add_key

    def send(self, method: str, path: str, body: Any = None, **query: Any) -> httpx2.Response:
        return self.request(method, f"/api/v1{path}", body, **query)

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> httpx2.Response:
        params = {name: value for name, value in query.items() if value is not None}
        try:
            response = self.http.request(method, self.origin + path, json=body, params=params)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            fail(f"No gateway answers at {self.origin} ({error}). Start one with `pinfold serve`, or give --url.")
        if not (response.is_success and response.headers.get("content-type", "").startswith("application/json")):
            fail(cause(response))
        return response

    def get(self, path: str, **query: Any) -> Any:
        return self.send("GET", path, **query).json()

    def every(self, path: str, **query: Any) -> Iterator[Any]:
        """All entries of a list, page by page."""
        after = None
        while True:
            page = self.get(path, limit=1000, after=after, **query)
            yield from page["data"]
            if not page["has_more"]:
                return
            after = page["data"][-1]["id"]


def cause(response: httpx2.Response) -> str:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url.copy_with(query=None)} answered {response.status_code}. Is that a pinfold gateway?"
    return f"{message} Give it with --key or PINFOLD_KEY." if response.status_code == 401 else message
