"""`pinfold run`: runs one program with its model calls going through a gateway."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli.options import DatabaseUrl, Window, fail, printable
from pinfold.cli.run import gateways
from pinfold.cli.run.clients import client_for
from pinfold.cli.run.clients.base import CannotProxy, Client, Invocation, take_option
from pinfold.cli.run.gateways import gateway_for
from pinfold.cli.run.process import exit_as, run_in_foreground

_NOT_FOUND = 127  # as in a shell
# No known client has these options, so they are pinfold's wherever they stand.
_ANYWHERE = ("upstream", "upstream_api", "database", "window")


def command(
    words: Annotated[
        list[str],
        typer.Argument(metavar="CLIENT [ARGS]...", help="claude, codex, opencode, pi, qwen, aider, or any command."),
    ],
    upstream: Annotated[
        str | None, typer.Option(help="The backend's base URL. Default: where the client would have gone.")
    ] = None,
    upstream_api: Annotated[
        str | None, typer.Option(help="The API of --upstream: chat (the default), messages, responses or client.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The backend's model. Default: the one that it lists.")] = None,
    window: Window = None,
    database: DatabaseUrl = None,
    profile: Annotated[str | None, typer.Option(help="The profile for the run.")] = None,
    defer_tools: Annotated[
        bool, typer.Option("--defer-tools", help="Show the model a short list of the tools, to load as it needs them.")
    ] = False,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file to trust with settings, over your own. Its pins add to yours.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Join this running gateway, with its backend and its rules. Also PINFOLD_URL.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(envvar="PINFOLD_KEY", help="A key, if generating needs one. The agent never gets an admin's."),
    ] = None,
) -> None:
    """Run a coding agent behind pinfold. The agent's own config files stay as they are."""
    name, *args = words
    client, program = client_for(name)
    flags: dict[str, Any] = {"upstream": upstream, "upstream_api": upstream_api, "database": database}
    flags |= {"window": window, "profile": profile, "config": config, "defer_tools": defer_tools or None}
    for option in _ANYWHERE if client.install else ():
        value, args = take_option(args, "--" + option.replace("_", "-"))
        flags[option] = value or flags[option]
    path = shutil.which(program) or _missing(client, program)

    with gateway_for(client.name, flags, url, key, model) as gateway, tempfile.TemporaryDirectory() as scratch:
        env = gateway.environment(key)
        try:
            launch = client.launch(Invocation(args, env, Path.cwd(), Path(scratch), gateway.route))
        except CannotProxy as reason:
            fail(f"{client.title or program} was not started. {reason}")
        _say(f"{client.title or program} goes through {gateway.describe(launch.destination)} {gateway.rules}")
        for line in filter(None, [*gateway.notes, launch.notice]):
            _say(line)
        os.environ.update(launch.network)
        status = run_in_foreground([path, *launch.args], _direct_to_loopback({**env, **launch.network, **launch.env}))
        for line in gateways.lines(gateway):
            _say(line)
    exit_as(status)


def _missing(client: Client, program: str) -> str:
    remedy = f"Install {client.title} with: {client.install}" if client.install else "Install it, or give its path."
    _say(f"`{program}` was not found. {remedy}")
    raise typer.Exit(_NOT_FOUND)


def _say(line: str) -> None:
    """Prints to standard error, as standard output is the client's. A closed terminal is ignored."""
    with suppress(OSError):
        print(f"pinfold: {printable(line)}", file=sys.stderr, flush=True)


def _direct_to_loopback(env: dict[str, str]) -> dict[str, str]:
    """Exempts loopback from the web proxy, which cannot reach a gateway on this machine."""
    direct = env.get("no_proxy") or env.get("NO_PROXY")
    if direct == "*" or not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in env):
        return env
    hosts = ",".join(filter(None, [direct, "127.0.0.1"]))
    return env | {"no_proxy": hosts, "NO_PROXY": hosts}
