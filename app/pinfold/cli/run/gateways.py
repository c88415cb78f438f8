"""The gateway for a run, and the lines with which the run closes."""

import asyncio
import logging
import os
import secrets
import shlex
import sys
from base64 import urlsafe_b64encode
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import platformdirs

from pinfold.cli import project as projects
from pinfold.cli.client import IN_A_RUN, ManagementClient, cause, segment
from pinfold.cli.options import fail, setting_up
from pinfold.cli.reading import one_line
from pinfold.cli.run.clients.base import GatewayRoute
from pinfold.gateway.admin_key import stored_key
from pinfold.gateway.settings import (
    CONFIG_FILE,
    DEFAULT_TENANT,
    Settings,
    located,
    named_file,
    user_file,
    user_settings,
)
from pinfold.store.database import Database, parse_url

# ----------------------------------------------------------------------------------------------------------------------
# The gateway for a run: one of the run's own, or the running one that `--url` names.

_MOST_READINGS = 10
_PROBE_SECONDS = 2
_ANSWER_SECONDS = 30
_KEY_VARIABLES = ("PINFOLD_ADMIN_KEY", "PINFOLD_KEY")


@dataclass(frozen=True)
class RunGateway:
    run: str
    """The run's id."""
    client: ManagementClient
    """Manages the gateway, which the agent's `route` cannot."""
    route: GatewayRoute
    rules: str
    """Says which project, files, rules and guards apply."""
    settings: Settings | None = None
    """None for a gateway that was running already."""
    config: Path | None = None
    """The file that the user named."""
    notes: Sequence[str] = ()
    """Lines on what was ignored or released at the start."""

    def describe(self, destination: str) -> str:
        """Where the calls go. `destination` is where the client would have sent them."""
        model = f", with the model {self.route.model}" if self.route.model else ""
        if not self.settings:
            return f"the gateway that runs at {self.client.origin}, to its backend{model}."
        backends = " and ".join(url for backend in self.settings.all_backends() for url in backend.urls)
        return f"pinfold to {destination if self.route.follows_client else backends}{model}."

    def environment(self, key: str | None) -> dict[str, str]:
        """The agent's environment: this process's, without any key that manages, under whatever name it stands."""
        configured = self.settings and self.settings.admin_key and self.settings.admin_key.get_secret_value()
        secret = {key, configured, stored_key(), *map(os.environ.get, _KEY_VARIABLES)} - {None, "", self.route.key}
        kept = {name: value for name, value in os.environ.items() if value not in secret}
        return kept | {IN_A_RUN: self.run}

    def how_to_inspect(self, page: str) -> str:
        if not self.settings:
            return f"To see what the model saw, open {self.client.origin}{page}"
        serve = ["pinfold", "serve"]
        if self.settings.database != _default_database():
            serve += ["--database", str(parse_url(self.settings.database))]  # without its password
        if self.config or CONFIG_FILE.exists():  # a server would trust this folder's file
            serve += ["--config", str(self.config or (user_file() if user_file().exists() else os.devnull))]
        return f"To see what the model saw, run `{shlex.join(serve)}` and open {_usual_origin(self.settings)}{page}"


@contextmanager
def gateway_for(
    client: str, flags: dict[str, Any], url: str | None, key: str | None, model: str | None
) -> Iterator[RunGateway]:
    """The gateway for a run. A flag that is not None describes the run's own, and so rules out a running one."""
    run, project = f"{client}-{secrets.token_hex(8)}", projects.name_of(Path.cwd())
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value is not None]
    if url and given:
        fail(f"The gateway at --url has its own settings. Leave out either --url or {' and '.join(given)}.")
    if url := url or (None if given or named_file(None) else os.environ.get("PINFOLD_URL")):
        yield _join(url, run, project, key, model)
        return
    with _start(flags, run, project, key, model) as gateway:
        yield gateway


def _join(url: str, run: str, project: str, key: str | None, model: str | None) -> RunGateway:
    client = ManagementClient(url, key)
    client.http.timeout = httpx2.Timeout(_ANSWER_SECONDS)
    base = f"{client.origin}/runs/{run}/projects/{urlsafe_b64encode(project.encode()).decode().rstrip('=')}"
    healthy = False
    with suppress(httpx2.HTTPError, httpx2.InvalidURL, ValueError):
        healthy = client.http.get(f"{base}/healthz", timeout=_PROBE_SECONDS).json() == {"status": "ok"}
    if not healthy:
        fail(f"No gateway of this version answers at {url}. Start one with `pinfold serve`, or leave out --url.")
    rules, own = _joined_rules_line(client, project), (user_file(), *projects.file_paths(Path.cwd()))
    if unread := [str(path) for path in own if os.path.isfile(path) and str(located(path)) not in rules]:
        rules += f" The rules in {' and '.join(unread)} do not apply there."
    key = _agents_key(client, key)
    return RunGateway(run, client, GatewayRoute(base, key, _models(ManagementClient(url, key), model)), rules)


@contextmanager
def _start(flags: dict[str, Any], run: str, project: str, key: str | None, model: str | None) -> Iterator[RunGateway]:
    """Starts the run's own gateway. It lives in a thread of this process, so it cannot be left behind."""
    from pinfold.api.manage.pins import rules_in_force
    from pinfold.api.server import in_thread  # slow to import, and a running gateway needs none of it
    from pinfold.cli.run.own_gateway import OwnGateway
    from pinfold.store import keys

    _log_to_file()
    with setting_up():
        settings = run_settings(flags)
        tenant = _tenant_of(key, settings)
        files, notes = projects.read_files(Path.cwd(), tenant, trusted={file.path for file in settings.pin_files})
        settings = settings.with_pin_files(files)
        app = OwnGateway(settings, run, project)
        follows_client = not ({"upstream", "backends"} & settings.model_fields_set)
        keyed = asyncio.run(app.gateway.database.read(keys.required))
        if keyed and follows_client:
            fail(
                "This database has keys, so the client's own credentials cannot pass through. "
                "Give another --database, or --upstream."
            )
        notes += asyncio.run(app.gateway.apply_configured_pins())
        rules = asyncio.run(rules_in_force(app.gateway, tenant, project)).model_dump()
    client = ManagementClient.of(app.gateway, key if keyed else None)
    key = _agents_key(client, key) if keyed else None
    with in_thread(app) as origin:
        if follows_client:
            route = GatewayRoute(origin + app.relay_path, follows_client=True)
        else:
            route = GatewayRoute(origin, key, _models(ManagementClient(origin, key), model))
        yield RunGateway(run, client, route, _rules_line(project, rules), settings, named_file(flags["config"]), notes)


def _agents_key(client: ManagementClient, given: str | None) -> str | None:
    """A key that only generates, if one is needed: the given one, or one that is made in place of an admin's."""
    with suppress(httpx2.HTTPError, ValueError, LookupError):
        response = client.http.post(f"{client.origin}/api/v1/runs/key")
        if response.status_code == httpx2.codes.FORBIDDEN and response.json()["error"]["code"] == "admin_key_needed":
            return given
        made: str | None = response.raise_for_status().json()["key"]
        return made
    return None


def _tenant_of(key: str | None, settings: Settings) -> str:
    """The tenant that the run's requests will have, for which the project's pins must hold."""
    from pinfold.store import keys

    if not key:
        return DEFAULT_TENANT
    with closing(Database(settings.database)) as database:
        row = asyncio.run(database.read(lambda connection: keys.find(connection, key)))
    return str(row.tenant) if row else DEFAULT_TENANT


def _joined_rules_line(client: ManagementClient, project: str) -> str:
    try:
        found = client.http.get(f"{client.origin}/api/v1/rules", params={"project": project}).raise_for_status().json()
    except httpx2.HTTPError:
        return f"Project {project}. That gateway's rules and guards apply, and only an admin's key can list them."
    return _rules_line(project, found)


def _rules_line(project: str, found: dict[str, Any]) -> str:
    where = f"Project {project}. Files: {', '.join(found['files']) or 'none'}."
    if not found["applies"]:
        return f"{where} The profile {found['profile']} applies no rule and no guard."
    return f"{where} Rules: {found['rules']}. Guards: {', '.join(found['guards']) or 'none'}."


def _models(client: ManagementClient, chosen: str | None) -> tuple[str, ...]:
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
    """The user's settings, with the defaults that suit an agent."""
    defer_tools = flags.get("defer_tools")
    settings = user_settings(**{name: value for name, value in flags.items() if name != "defer_tools"}).for_one_user()
    changes: dict[str, Any] = {}
    if "hosted_tools" not in settings.model_fields_set:
        changes["hosted_tools"] = "drop"  # agents offer their maker's web search to any backend
    if defer_tools:
        profile = settings.profiles[settings.profile].model_copy(update={"defer_tools": True})
        changes["profiles"] = settings.profiles | {settings.profile: profile}
    return settings.model_copy(update=changes)


def _default_database() -> Any:
    return Settings.model_fields["database"].get_default(call_default_factory=True)


def _usual_origin(settings: Settings) -> str:
    """Where `pinfold serve` listens under these settings."""
    return f"http://127.0.0.1:{settings.port}"


def _log_to_file() -> None:
    """Sends the gateway's own log to a file, since the terminal is the client's."""
    from pinfold.gateway.telemetry.observer import configure_logging

    configure_logging(logging.WARNING, platformdirs.user_log_path("pinfold", ensure_exists=True) / "run.log")


# ----------------------------------------------------------------------------------------------------------------------
# The lines that close a run.


def lines(gateway: RunGateway) -> list[str]:
    http, origin = gateway.client.http, gateway.client.origin
    try:
        response = http.get(f"{origin}/api/v1/runs/{gateway.run}")
        if response.status_code == httpx2.codes.NOT_FOUND:  # a run is known only by its turns
            return ["No model call came through the gateway."]
        run, signing_in = response.raise_for_status().json(), ""
        if gateway.client.is_local or sys.stderr.isatty():  # else others may read this, and reach the gateway
            signing_in = "?sign-in=" + http.post(f"{origin}/api/v1/sign-ins").raise_for_status().json()["token"]
    except httpx2.HTTPError:  # the gateway has gone, or the key is no admin's
        return [f"The run's counts cannot be read. The inspector is at {origin}/ui/"]
    failed = f" ({run['failed']} failed)" if run["failed"] else ""
    counts = (
        f"{_counted(run['turns'], 'turn')}{failed}, {_counted(run['folds'], 'fold')}, "
        f"{_counted(run['rules'], 'rule')} held, {_counted(run['blocked'], 'call')} blocked."
    )
    only = f"conversations/{segment(run['conversations'][0])}" if len(run["conversations"]) == 1 else ""
    return [
        counts,
        *map(one_line, [*_readings(run["typed"]), *run["warnings"]]),
        gateway.how_to_inspect(f"/ui/{only}{signing_in}"),
    ]


def _cut(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:79]}…"


def _readings(typed: Sequence[dict[str, str | None]]) -> list[str]:
    """How each typed rule was read. Those that bind come first, since the user may count on them."""
    said = [
        f'"{_cut(str(rule["text"]))}" '
        + (f"stops {rule['stops']}." if rule["stops"] else "is only shown to the model.")
        for rule in sorted(typed, key=lambda rule: not rule["stops"])
    ]
    rest = len(said) - _MOST_READINGS
    return said if rest <= 0 else [*said[:_MOST_READINGS], f"The inspector has {_counted(rest, 'more typed rule')}."]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
