"""The management API as commands reach it: on a running gateway, or in this process, straight on the database."""

import asyncio
import atexit
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx2

from pinfold.backends.server import trusted_certificates
from pinfold.cli.options import DEFAULT_URL, fail, note, setting_up
from pinfold.gateway.admin_key import admin_key, proof, stored_key
from pinfold.gateway.settings import Settings, user_settings
from pinfold.store.database import parse_url, shown_url

if TYPE_CHECKING:
    from pinfold.gateway.gateway import GatewayCore

IN_A_RUN = "PINFOLD_RUN"
"""The variable that tells a command that an agent may be behind it."""

_PROBE_SECONDS = 2
_THIS_MACHINE = re.compile(r"https?://(?:127\.0\.0\.1|localhost|\[::1\])(?::\d+)?(?:/|$)")
_HARMLESS_POSTS = ("/pins", "/pins/size", "/check")


def segment(name: str) -> str:
    """An id as one part of a path. Its dots are escaped too, or `..` would name the path above."""
    if not name:
        fail("An id cannot be empty.")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def refuse_in_a_run() -> None:
    """Stops an agent that meets a guard and reaches for the command that lifts it. It is no sandbox."""
    if os.environ.get(IN_A_RUN):
        fail("Within `pinfold run`, commands only read and add pins. The user can do this in another terminal.")


class ManagementClient:
    """Calls the management API, by default with the user's key. A failure stops the command and names its cause."""

    def __init__(self, url: str, key: str | None, transport: httpx2.BaseTransport | None = None) -> None:
        self.origin = url.rstrip("/").removesuffix("/v1")
        if not self.origin.startswith(("http://", "https://")):
            fail(f"--url must start with http:// or https://, as in {DEFAULT_URL}.")
        headers = {b"authorization": f"Bearer {key.strip()}".encode()} if key else {}
        # No proxy variable applies, but SSL_CERT_FILE does. An audit or a slow model may take any time to answer.
        self.http = httpx2.Client(
            headers=headers,
            timeout=httpx2.Timeout(None, connect=10),
            verify=trusted_certificates(),
            trust_env=False,
            transport=transport,
        )
        self.is_local = bool(_THIS_MACHINE.match(self.origin))
        if not key:
            with setting_up():
                configured = user_settings().admin_key
            # The key that this machine made is never sent to another.
            if own := configured.get_secret_value() if configured else self.is_local and stored_key():
                self.manage_with(own)

    @classmethod
    def of(cls, gateway: "GatewayCore", key: str | None = None) -> "ManagementClient":
        """Manages a gateway of this process, without a socket."""
        return cls("http://localhost", key or admin_key(gateway.settings), _InProcess(gateway))

    def manage_with(self, key: str) -> None:
        """Sends this key with management requests only, as one on a model call would keep the backend's from it."""

        def add_key(request: httpx2.Request) -> httpx2.Request:
            if "/api/v1/" in request.url.path:
                request.headers["authorization"] = f"Bearer {key}"
            return request

        self.http.auth = add_key

    def send(self, method: str, path: str, body: Any = None, **query: Any) -> httpx2.Response:
        # Adding a pin under a name replaces its namesake.
        only_adds = method == "POST" and path in _HARMLESS_POSTS and not (path == "/pins" and body.get("name"))
        if not (method == "GET" or only_adds):
            refuse_in_a_run()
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


class _InProcess(httpx2.BaseTransport):
    """The routes without a server, and so without its background work, such as erasing idle conversations."""

    def __init__(self, gateway: "GatewayCore") -> None:
        from pinfold.api.app import create_app  # slow to import, and a running gateway needs none of it

        self._app = httpx2.ASGITransport(create_app(gateway), raise_app_exceptions=False)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        async def handle() -> httpx2.Response:
            response = await self._app.handle_async_request(request)
            return httpx2.Response(response.status_code, headers=response.headers, content=await response.aread())

        return asyncio.run(handle())


def connect(
    url: str | None, key: str | None, database: str | None = None, config: Path | None = None
) -> ManagementClient:
    """A client for the named gateway, else for the user's `pinfold serve` at the usual port, else for their log."""
    if url and not (database or config):
        return ManagementClient(url, key)
    with setting_up():
        settings = user_settings(config, database=database)
    is_named = database or config or any(map(os.environ.get, ("PINFOLD_DATABASE", "PINFOLD_CONFIG")))
    return (None if is_named else _running(settings, key)) or _on_database(settings, key)


def _running(settings: Settings, key: str | None) -> ManagementClient | None:
    """A client for the user's running gateway. It must prove that it has their key, since anyone can listen there."""
    origin, challenge = f"http://127.0.0.1:{settings.port}", secrets.token_hex(16)
    try:
        with httpx2.Client(timeout=_PROBE_SECONDS, trust_env=False, verify=False) as http:  # plain HTTP needs no CAs
            answer = dict(http.get(f"{origin}/healthz", params={"challenge": challenge}).json())
    except (httpx2.HTTPError, ValueError, TypeError):
        return None
    if answer.get("status") != "ok":
        return None
    own, database = admin_key(settings), shown_url(settings.database)
    if not key and answer.get("port") != proof(own, challenge, settings.port):
        note(f"Using {database}. The gateway at {origin} has another admin key: to use it, give --key.")
        return None
    if not key and answer.get("database") != proof(own, challenge, database):
        note(f"Using the gateway at {origin}. For the log and pins of `pinfold run`, give --database {database}")
    return ManagementClient(origin, key or own)


def _on_database(settings: Settings, key: str | None) -> ManagementClient:
    from pinfold.gateway.gateway import GatewayCore

    if "database" in settings.model_fields_set:
        check_exists(settings.database)
    # A pin's size is judged by the backend's window, but no address is tried that the user did not name.
    has_backend = {"upstream", "backends"} & settings.model_fields_set
    nowhere = None if has_backend else httpx2.MockTransport(lambda _: httpx2.Response(404))
    with setting_up():
        gateway = GatewayCore(settings.model_copy(update={"compressor": None, "embedder": None}), nowhere)
    atexit.register(gateway.database.close)
    return ManagementClient.of(gateway, key)


def check_exists(database: str) -> None:
    """Stops the command if the SQLite file is missing. Opening a mistyped one would show an empty log."""
    url = parse_url(database)
    if url.drivername == "sqlite" and not Path(url.database or "").exists():
        fail(f"There is no database at {url.database}. Give the gateway's --database or --config.")


def cause(response: httpx2.Response) -> str:
    try:
        message = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"{response.url.copy_with(query=None)} answered {response.status_code}. Is that a pinfold gateway?"
    return f"{message} Give it with --key or PINFOLD_KEY." if response.status_code == 401 else message
