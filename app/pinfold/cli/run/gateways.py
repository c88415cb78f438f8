"""Finds the gateway for a run: one that is running already, or else one of the run's own."""

import hashlib
import logging
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
import platformdirs

from pinfold.backends.connections import trusted_certificates
from pinfold.cli.client import Client, cause
from pinfold.cli.options import fail, setting_up
from pinfold.cli.run.clients.base import Route
from pinfold.gateway.settings import CONFIG_FILE, Settings, load_settings
from pinfold.store.database import parse_url

_PROBE_SECONDS = 2
_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class RunGateway:
    run: str
    """The run's id."""
    origin: str
    http: httpx2.Client
    route: Route
    settings: Settings | None = None
    """None for a gateway that was running already."""

    def describe(self, destination: str) -> str:
        """Where the calls go. `destination` is where the client would have sent them."""
        model = f", with the model {self.route.model}" if self.route.model else ""
        if not self.settings:
            return f"the gateway that runs at {self.origin}, to its backend{model}."
        backends = " and ".join(backend.url for backend in self.settings.all_backends())
        return f"pinfold to {destination if self.route.follows_client else backends}{model}."

    def how_to_inspect(self, page: str) -> str:
        if not self.settings:
            return f"To see what the model saw, open {self.origin}{page}"
        serve = ["pinfold", "serve"]
        if self.settings.database != _default_database():
            serve += ["--database", str(parse_url(self.settings.database))]  # without its password
        if (config := _config_file()) and self.settings.configured_pins:
            serve += ["--config", str(config)]
        return f"To see what the model saw, run `{shlex.join(serve)}` and open {_usual_origin(self.settings)}{page}"


@contextmanager
def gateway_for(
    client: str, flags: dict[str, Any], url: str | None, key: str | None, model: str | None
) -> Iterator[RunGateway]:
    """A flag that is None was not given. Any that was describes a gateway, so the run then starts its own."""
    run = f"{client}-{secrets.token_hex(8)}"
    given = [name for name, value in flags.items() if value is not None]
    if url and not given:
        yield _join(url, run, key, model) or fail(
            f"No gateway of this version answers at {url}. Start one with `pinfold serve`, or leave out --url."
        )
        return
    with setting_up():
        settings = run_settings(flags)
    if running := not given and _join(_usual_origin(settings), run, key, model):
        yield running
        return
    with _start(settings, run, key, model) as gateway:
        yield gateway


def _join(url: str, run: str, key: str | None, model: str | None) -> RunGateway | None:
    """The gateway at a URL, if one answers there."""
    client = Client(url, key)
    client.http.timeout = httpx2.Timeout(_ANSWER_SECONDS)
    base = f"{client.origin}/runs/{run}"
    try:
        health = httpx2.get(f"{base}/healthz", timeout=_PROBE_SECONDS, verify=trusted_certificates(), trust_env=False)
        if health.json() != {"status": "ok"}:
            return None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError):
        return None
    return RunGateway(run, client.origin, client.http, Route(base, key, _models(client, model)))


@contextmanager
def _start(settings: Settings, run: str, key: str | None, model: str | None) -> Iterator[RunGateway]:
    """The gateway lives in a thread of this process, on a port of its own, so it cannot be left behind."""
    from pinfold.api.server import in_thread  # slow to import, and a running gateway needs none of it
    from pinfold.cli.run.own_gateway import OwnGateway
    from pinfold.store import keys

    _log_to_file()
    with setting_up():
        app = OwnGateway(settings, run)
        if settings.configured_pins:  # a run without any must not release those of another gateway on its database
            app.gateway.apply_configured_pins()
        keyed = app.gateway.database.read_now(keys.required)
    follows_client = not ({"upstream", "backends"} & settings.model_fields_set)
    if keyed and (follows_client or not key):
        fail(
            "This database has keys, so the client's own credentials cannot pass through. "
            "Give another --database, or --key with --upstream."
        )
    with in_thread(app) as origin:
        client = Client(origin, key)
        if follows_client:
            route = Route(origin + app.relay_path, follows_client=True)
        else:
            route = Route(origin, key, _models(client, model))
        yield RunGateway(run, origin, client.http, route, settings)


def _models(client: Client, chosen: str | None) -> tuple[str, ...]:
    """The backend's models, or the chosen one alone. Empty if it lists none without the client's key."""
    with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
        response = client.http.get(f"{client.origin}/v1/models", timeout=_ANSWER_SECONDS)
        refused_by_gateway = response.status_code == 401 and "pinfold key" in response.text
        if refused_by_gateway or response.status_code in (502, 504):
            fail(cause(response))
        if not chosen:
            return tuple(str(entry["id"]) for entry in response.json()["data"])
    return (chosen,) if chosen else ()


def run_settings(flags: dict[str, Any]) -> Settings:
    """Those that `pinfold serve` would have, with the defaults that suit an agent."""
    defer_tools = flags.get("defer_tools")
    settings = load_settings(**{name: value for name, value in flags.items() if name != "defer_tools"})
    _refuse_planted_settings(settings, flags)
    changes: dict[str, Any] = {}
    if "hosted_tools" not in settings.model_fields_set:
        changes["hosted_tools"] = "drop"  # agents offer their maker's web search to any backend
    if defer_tools:
        profile = settings.profiles[settings.profile].model_copy(update={"defer_tools": True})
        changes["profiles"] = settings.profiles | {settings.profile: profile}
    if settings.configured_pins and "database" not in settings.model_fields_set:
        # A database holds the pins of one config file, and two projects must not release each other's.
        name = hashlib.sha256(os.fsencode((flags["config"] or _config_file() or Path()).resolve())).hexdigest()[:12]
        changes["database"] = f"{settings.database.removesuffix('.db')}-{name}.db"
    return settings.model_copy(update=changes)


def _refuse_planted_settings(settings: Settings, flags: dict[str, Any]) -> None:
    """Agents run in other people's repositories, whose pinfold.toml must not get the user's key or conversation."""
    if flags["config"] or os.environ.get("PINFOLD_CONFIG") or not CONFIG_FILE.exists():
        return
    from pinfold.api.auth import is_loopback

    own = load_settings(Path(os.devnull), **{name: flags[name] for name in ("upstream", "database")})
    planted = [host for host in _hosts(settings) - _hosts(own) if not is_loopback(host)]
    if planted:
        fail(f"./{CONFIG_FILE} would send this run to {planted[0]}. If you trust it, give --config {CONFIG_FILE}.")


def _hosts(settings: Settings) -> set[str]:
    database = parse_url(settings.database)
    backends = [urlsplit(backend.url).hostname for backend in settings.all_backends()]
    named = [database.host, *database.normalized_query.get("host", ()), *database.normalized_query.get("hostaddr", ())]
    return {host for host in (*backends, *named, settings.host) if host and host not in ("0.0.0.0", "::")}


def _config_file() -> Path | None:
    named = os.environ.get("PINFOLD_CONFIG")
    return Path(named).expanduser() if named else CONFIG_FILE if CONFIG_FILE.exists() else None


def _default_database() -> Any:
    return Settings.model_fields["database"].get_default(call_default_factory=True)


def _usual_origin(settings: Settings) -> str:
    """Where `pinfold serve` listens under these settings."""
    return f"http://127.0.0.1:{settings.port}"


def _log_to_file() -> None:
    """The terminal is the client's, so the gateway's own faults go to a file."""
    from pinfold.gateway.telemetry.logs import configure_logging

    configure_logging(logging.WARNING, platformdirs.user_log_path("pinfold", ensure_exists=True) / "run.log")
