"""The management API, for commands that talk to a running gateway."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx2

from pinfold.backends.connections import trusted_certificates
from pinfold.cli.options import DEFAULT_URL, fail


def segment(name: str) -> str:
    """An id as one part of a path. Its dots are escaped too, or `..` would name the path above."""
    if not name:
        fail("An id cannot be empty.")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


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
