"""Codex, whose every setting can be overridden with `-c`."""

import json
import shutil
import subprocess
import tomllib
from io import StringIO
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from pinfold.cli.run.clients.base import (
    ENDLESS_WINDOW,
    FOLD_HEADER,
    OPENAI_URL,
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    network_variables,
    read_json,
    read_text,
    setting,
    take_options,
    whole_number,
)

_KEY_VARIABLE = "PINFOLD_CODEX_KEY"
_CHATGPT_URL = "https://chatgpt.com/backend-api"
_USUAL_WINDOW, _COMPACTION_PERCENT = 272_000, 90  # the window is also that of a model that it does not know
_STEP_TOKENS = 20_000
_NO_COMPACTION: dict[str, Any] = {
    "model_context_window": ENDLESS_WINDOW,
    "model_auto_compact_token_limit": ENDLESS_WINDOW,
}


def _launch(run: Invocation) -> Launch:
    if "--oss" in run.args:
        raise CannotProxy("With --oss it goes straight to its local server. Give that server as --upstream instead.")
    overrides, args = take_options(run.args, "-c", "--config")
    home = Path(run.env.get("CODEX_HOME") or run.home / ".codex")
    env, own, config = {}, "", _config(run, home, overrides)
    if run.route.follows_client:
        own, provider = _own_provider(run, home, config)
    else:
        provider = _new_provider(run.route.url(), env_key=_KEY_VARIABLE)
        env[_KEY_VARIABLE] = run.backend_key("CODEX_API_KEY", "OPENAI_API_KEY")
    in_use = provider.get("model_provider") or config["model_provider"]
    provider[f"model_providers.{in_use}.http_headers.{FOLD_HEADER}"] = _fold_points(run, _config(run, home, []))
    defaults = _NO_COMPACTION | ({"model": run.route.model} if run.route.model else {})
    # Later overrides win: the user's own may choose a model, but not another address.
    pairs = [*_pairs(defaults), *overrides, *_pairs(provider)]
    network = network_variables(dotenv_values(stream=StringIO(read_text(home / ".env"))))
    return Launch([*(word for pair in pairs for word in ("-c", pair)), *args], env, own, network=network)


def _fold_points(run: Invocation, config: dict[str, Any]) -> str:
    """The sizes at which to fold: a step before Codex compacts, which for some models no setting prevents."""
    point = (whole_number(config.get("model_context_window")) or _USUAL_WINDOW) * _COMPACTION_PERCENT // 100
    point = min(whole_number(config.get("model_auto_compact_token_limit")) or point, point)
    point -= min(_STEP_TOKENS, point // 10)
    return f"{point}, {_COMPACTION_PERCENT - 10}%" if run.route.follows_client else str(point)


def _pairs(settings: dict[str, Any]) -> list[str]:
    return [f"{name}={json.dumps(value)}" for name, value in settings.items()]


def _new_provider(url: str, **fields: Any) -> dict[str, Any]:
    table = {"name": "pinfold", "base_url": url, "wire_api": "responses", **fields}
    return {"model_provider": "pinfold", **{f"model_providers.pinfold.{name}": value for name, value in table.items()}}


def _own_provider(run: Invocation, home: Path, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The base URL of the user's provider, and the overrides that put the gateway in front of it."""
    name = config.get("model_provider", "openai")
    if name == "openai":
        own = str(config.get("openai_base_url") or run.env.get("OPENAI_BASE_URL") or _default_url(run, home, config))
        # Under a provider of another name, /compact writes a summary that can be read instead of an opaque one.
        return own, _new_provider(run.route.url(own), requires_openai_auth=True)
    own = setting(config, "model_providers", name, "base_url")
    if not own and setting(config, "model_providers", name, "requires_openai_auth"):
        own = _default_url(run, home, config)
    if not own:
        raise CannotProxy(f"Its provider `{name}` has no `base_url` in config.toml. Give one, or give --upstream.")
    table = f"model_providers.{name}"
    return own, {f"{table}.base_url": run.route.url(str(own)), f"{table}.supports_websockets": False}


def _default_url(run: Invocation, home: Path, config: dict[str, Any]) -> str:
    """Where its own provider is, which depends on how it is signed in."""
    chatgpt = f"{str(config.get('chatgpt_base_url') or _CHATGPT_URL).rstrip('/')}/codex"
    if run.env.get("CODEX_API_KEY"):
        return OPENAI_URL
    if auth := read_json(home / "auth.json"):
        mode = auth.get("auth_mode") or ("apikey" if auth.get("OPENAI_API_KEY") else "chatgpt")
        return OPENAI_URL if str(mode).lower() == "apikey" else chatgpt
    program = shutil.which("codex", path=run.env.get("PATH", ""))
    if program:  # only Codex can read a sign-in that is in the system's keyring
        status = subprocess.run([program, "login", "status"], env=run.env, capture_output=True, check=False)
        if status.returncode == 0:
            return OPENAI_URL if b"API key" in status.stdout + status.stderr else chatgpt
    raise CannotProxy("It is not signed in. Run `codex login` first, or give --upstream.")


def _config(run: Invocation, home: Path, overrides: list[str]) -> dict[str, Any]:
    config = _read_toml(home / "config.toml")
    if profile := run.option("-p", "--profile") or config.get("profile"):
        config = merged(config, setting(config, "profiles", profile) or {}, _read_toml(home / f"{profile}.config.toml"))
    return merged(config, *map(_override, overrides))


def _override(pair: str) -> dict[str, Any]:
    """Reads a `-c` pair as Codex does: a value that is not TOML is a string."""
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
