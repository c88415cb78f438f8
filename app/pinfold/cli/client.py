"""The management API, for commands that talk to a running gateway."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx

from pinfold.cli.options import fail


def segment(name: str) -> str:
    """An id as one part of a path."""
    return quote(name, safe="", errors="replace")


class Client:
    """Every failure stops the command with one line that names the cause."""

    def __init__(self, url: str, key: str | None) -> None:
        self.origin = url.rstrip("/").removesuffix("/v1")
        headers = {b"authorization": f"Bearer {key.strip()}".encode()} if key else {}
        self.http = httpx.Client(headers=headers, timeout=300, trust_env=False)

    def send(self, method: str, path: str, body: Any = None, **query: Any) -> httpx.Response:
        return self.request(method, f"/api/v1{path}", body, **query)

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> httpx.Response:
        params = {name: value for name, value in query.items() if value is not None}
        try:
            response = self.http.request(method, self.origin + path, json=body, params=params)
        except (httpx.HTTPError, httpx.InvalidURL):
            fail(f"No gateway answers at {self.origin}. Start one with `pinfold serve`, or give --url.")
        if not response.is_success:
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


def cause(response: httpx.Response) -> str:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url.copy_with(query=None)} answered {response.status_code}. Is that a pinfold gateway?"
    return f"{message} Give it with --key or PINFOLD_KEY." if response.status_code == 401 else message
