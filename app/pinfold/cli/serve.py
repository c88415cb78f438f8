"""`pinfold serve`"""

import asyncio
import json
import logging
import os
import socket
import sys
import tempfile
from typing import Annotated, Any

import typer
import uvicorn

from pinfold.api.app import create_app
from pinfold.api.auth import is_loopback, sign_in_link
from pinfold.api.server import DRAIN_SECONDS, OPTIONS, WORKER_FLAGS, tune_process
from pinfold.cli.options import Config, DatabaseUrl, Upstream, UpstreamApi, Window, fail, setting_up
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import Settings, load_settings
from pinfold.gateway.telemetry.observer import SHARED_FOLDER, configure_logging
from pinfold.store import keys

log = logging.getLogger(__name__)


def command(
    upstream: Upstream = None,
    upstream_api: UpstreamApi = None,
    port: Annotated[int | None, typer.Option(help="Default: 8700.")] = None,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    database: DatabaseUrl = None,
    window: Window = None,
    profile: Annotated[str | None, typer.Option(help="For requests that name none.")] = None,
    config: Config = None,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: 1.")] = None,
    allow_open: Annotated[bool, typer.Option("--allow-open", help="Let anyone who can connect generate.")] = False,
) -> None:
    """Run the gateway. Every setting also comes from PINFOLD_* variables and from pinfold.toml."""
    flags: dict[str, Any] = {"upstream": upstream, "port": port, "host": host, "database": database, "window": window}
    flags |= {"profile": profile, "config": config, "workers": workers, "allow_open": allow_open or None}
    flags["upstream_api"] = upstream_api
    configure_logging()
    tune_process()
    with setting_up():
        settings = load_settings(**flags)
        gateway = GatewayCore(settings)
        keyed = asyncio.run(gateway.database.read(keys.required))
        if not (is_loopback(settings.host) or settings.allow_open or keyed):
            fail(
                f"Without keys, anyone who can reach {settings.host} could use the backend. "
                "Make a key with `pinfold key create`, or give --allow-open."
            )
    listener = _listen(settings)
    with setting_up():
        # Only now, so that a start that fails leaves a running gateway's pins alone.
        asyncio.run(gateway.apply_configured_pins())
    name, number = f"[{settings.host}]" if ":" in settings.host else settings.host, listener.getsockname()[1]
    urls = [url for backend in settings.all_backends() for url in backend.urls]
    facts = {"backends": urls, "database": str(gateway.database.url)}
    log.info(f"Serving http://{name}:{number}/v1", extra={"facts": facts})
    _offer_inspector(gateway, number, is_personal=is_loopback(settings.host) and not keyed)
    if settings.workers == 1:
        app = create_app(gateway)
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=DRAIN_SECONDS, **OPTIONS)).run([listener])
    else:
        asyncio.run(gateway.services.close())
        _run_workers(settings.workers, flags, listener)


def _offer_inspector(gateway: GatewayCore, port: int, *, is_personal: bool) -> None:
    """Says how to open the inspector. A shared gateway's log gets no link that signs in, as others may read it."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway.settings.host, gateway.settings.host)
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if is_personal or sys.stderr.isatty():
        with setting_up():
            log.info(f"Open the inspector at {asyncio.run(sign_in_link(gateway, origin))} (the link signs in once)")
    else:
        compose = "with Compose, `docker compose exec gateway pinfold key admin`"
        log.info(f"The inspector is at {origin}/ui/. To get its key, run `pinfold key admin`, or {compose}")


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        fail(f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}.")
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run_workers(workers: int, flags: dict[str, Any], listener: socket.socket) -> None:
    from uvicorn.supervisors import Multiprocess

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({WORKER_FLAGS: json.dumps(flags, default=str), SHARED_FOLDER: folder})
        app = "pinfold.api.server:worker_app"
        config = uvicorn.Config(app, factory=True, workers=workers, timeout_graceful_shutdown=DRAIN_SECONDS, **OPTIONS)
        Multiprocess(config, sockets=[listener]).run()
