"""Codex, whose every setting can be overridden with `-c`."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pinfold.cli.run.clients.base import (
    ENDLESS_WINDOW,
    OPENAI_URL,
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    read_json,
    read_text,
    setting,
    take_options,
)

_KEY_VARIABLE = "PINFOLD_CODEX_KEY"
_NO_COMPACTION: dict[str, Any] = {
    "model_context_window": ENDLESS_WINDOW,
    "model_auto_compact_token_limit": ENDLESS_WINDOW,
}


def _launch(run: Invocation) -> Launch:
    if "--oss" in run.args:
        raise CannotProxy("With --oss it goes straight to its local server. Give that server as --upstream instead.")
    overrides, args = take_options(run.args, "-c", "--config")
    env, own = {}, ""
    if run.route.follows_client:
        own, provider = _own_provider(run, overrides)
    else:
        provider = _new_provider(run.route.url(), env_key=_KEY_VARIABLE)
        env[_KEY_VARIABLE] = run.backend_key("CODEX_API_KEY", "OPENAI_API_KEY")
    defaults = _NO_COMPACTION | ({"model": run.route.model} if run.route.model else {})
    # Later overrides win: the user's own may choose a model, but not another address.
    pairs = [*_pairs(defaults), *overrides, *_pairs(provider)]
    return Launch([*(word for pair in pairs for word in ("-c", pair)), *args], env, own)


def _pairs(settings: dict[str, Any]) -> list[str]:
    return [f"{name}={json.dumps(value)}" for name, value in settings.items()]


def _new_provider(url: str, **fields: Any) -> dict[str, Any]:
    table = {"name": "pinfold", "base_url": url, "wire_api": "responses", **fields}
    return {"model_provider": "pinfold", **{f"model_providers.pinfold.{name}": value for name, value in table.items()}}


def _own_provider(run: Invocation, overrides: list[str]) -> tuple[str, dict[str, Any]]:
    """The base URL of the user's provider, and the overrides that put the gateway in front of it."""
    home = Path(run.env.get("CODEX_HOME") or run.home / ".codex")
    config = _config(run, home, overrides)
    name = config.get("model_provider", "openai")
    if name == "openai":
        auth = read_json(home / "auth.json")
        if auth.get("tokens") and not (auth.get("OPENAI_API_KEY") or run.env.get("CODEX_API_KEY")):
            raise CannotProxy(
                "It is signed in with ChatGPT, which pinfold cannot proxy. "
                "Sign in with `codex login --with-api-key`, or give --upstream."
            )
        own = str(config.get("openai_base_url") or run.env.get("OPENAI_BASE_URL") or OPENAI_URL)
        # Under a provider of another name, /compact writes a summary that can be read instead of an opaque one.
        return own, _new_provider(run.route.url(own), requires_openai_auth=True)
    if not (own := setting(config, "model_providers", name, "base_url")):
        raise CannotProxy(f"Its provider `{name}` has no `base_url` in config.toml. Give one, or give --upstream.")
    if setting(config, "model_providers", name, "query_params"):
        raise CannotProxy(f"Its provider `{name}` needs `query_params`, which pinfold does not pass on.")
    table = f"model_providers.{name}"
    return own, {f"{table}.base_url": run.route.url(str(own)), f"{table}.supports_websockets": False}


def _config(run: Invocation, home: Path, overrides: list[str]) -> dict[str, Any]:
    config = _read_toml(home / "config.toml")
    if profile := run.option("-p", "--profile") or config.get("profile"):
        config = merged(config, setting(config, "profiles", profile) or {}, _read_toml(home / f"{profile}.config.toml"))
    return merged(config, *map(_override, overrides))


def _override(pair: str) -> dict[str, Any]:
    """As Codex reads `-c`: a value that is not TOML is a string."""
    try:
        return tomllib.loads(pair)
    except tomllib.TOMLDecodeError:
        path, _, value = pair.partition("=")
    table: Any = value
    for name in reversed(path.strip().split(".")):
        table = {name: table}
    return dict(table)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CannotProxy(f"{path} is not valid TOML: {error}.") from None


CLIENT = Client("codex", "Codex", "codex", "npm install -g @openai/codex", _launch)
