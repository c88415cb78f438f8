"""The gateway that a run starts for itself.

With no upstream of its own it follows the client: each URL under `relay_path` names the base URL that the client would
have used, so the user can switch providers in mid-run. That path holds a secret, or any local process could have the
gateway call any address.
"""

import re
import secrets
from base64 import urlsafe_b64decode

from fastapi import FastAPI
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from pinfold.api.app import create_app
from pinfold.api.proxy.identity import enter_run
from pinfold.api.reading import RELAYED
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import BackendSettings, Settings

_MANAGEMENT = re.compile(r"/(?:api/v1|ui|metrics)(?:/|$)")
_ONLY_GENERATES = JSONResponse({"error": {"message": "A run's address only generates.", "code": "not_found"}}, 404)


class OwnGateway:
    """A run's own gateway, as an ASGI app. Every request that it takes belongs to the run and its project."""

    def __init__(self, settings: Settings, run: str, project: str) -> None:
        settings = settings.for_a_run()
        self.gateway = GatewayCore(settings)
        self.relay_path = f"/to/{secrets.token_hex(12)}"
        self._settings, self._run, self._project = settings, run, project
        self._app = create_app(self.gateway)
        self._relays: dict[str, FastAPI] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            for relay in self._relays.values():
                await relay.state.gateway.services.close()
            return
        app, prefix = self._app, ""
        if scope["path"].startswith(f"{self.relay_path}/"):
            encoded = scope["path"].split("/")[3]
            app, prefix = await self._relay(encoded), f"{self.relay_path}/{encoded}"
            scope = {**scope, RELAYED: True}
        scope = enter_run(scope, self._run, self._project, prefix)
        await (_ONLY_GENERATES if _MANAGEMENT.match(scope["path"]) else app)(scope, receive, send)

    async def _relay(self, encoded: str) -> FastAPI:
        """The gateway for a destination, made on first use. These gateways share the database, as replicas do."""
        if encoded not in self._relays:
            url = urlsafe_b64decode(f"{encoded}==").decode()
            api = self._settings.upstream_api if "upstream_api" in self._settings.model_fields_set else "client"
            backend = BackendSettings(url=url, api=api, window=self._settings.window)
            gateway = GatewayCore(self._settings.model_copy(update={"backends": [backend]}))
            self._relays[encoded] = create_app(gateway)
            await gateway.__aenter__()
        return self._relays[encoded]
