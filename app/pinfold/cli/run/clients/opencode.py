"""opencode, which lays OPENCODE_CONFIG_CONTENT over its config files."""

import json
from pathlib import Path
from typing import Any

from pinfold.cli.run.clients import plugins
from pinfold.cli.run.clients.base import (
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    parse_json,
    read_json,
    setting,
    take_option,
)

_CONTENT = "OPENCODE_CONFIG_CONTENT"


def _launch(run: Invocation) -> Launch:
    if "--pure" in run.args or run.env.get("OPENCODE_PURE"):
        raise CannotProxy("With --pure it would not load the plugin that points it at pinfold. Leave that out.")
    if run.args[:1] == ["attach"] or run.option("--attach"):
        raise CannotProxy("The server that it attaches to makes the model calls. Use `pinfold run opencode serve`.")
    config, args = parse_json(run.env.get(_CONTENT, ""), _CONTENT), run.args
    config["plugin"] = [*(config.get("plugin") or []), plugins.plugin_file("opencode.mjs").as_uri()]
    if run.route.follows_client:
        _check_sign_in(run, config)
    else:
        asked, args = take_option(args, "-m", "--model")
        config = merged(config, _backend_provider(run, plugins.backend_models(run, asked)))
    env = {_CONTENT: json.dumps(config), "OPENCODE_DISABLE_AUTOCOMPACT": "1", "OPENCODE_DISABLE_PRUNE": "1"}
    return Launch(args, env | plugins.route_variable(run))


def _backend_provider(run: Invocation, models: list[str]) -> dict[str, Any]:
    options = {"baseURL": run.route.url(), "apiKey": run.backend_key("OPENAI_API_KEY")}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {name: {} for name in models}}
    return {
        "provider": {plugins.PROVIDER: provider},
        "enabled_providers": [plugins.PROVIDER],
        **dict.fromkeys(("model", "small_model"), f"{plugins.PROVIDER}/{models[0]}"),
    }


def _check_sign_in(run: Invocation, content: dict[str, Any]) -> None:
    folders = Path(run.env.get("XDG_CONFIG_HOME") or run.home / ".config", "opencode"), run.cwd
    files = [read_json(folder / name) for folder in folders for name in ("opencode.json", "opencode.jsonc")]
    provider = str(run.option("-m", "--model") or merged(*files, content).get("model", "")).partition("/")[0]
    plugins.check_provider(provider)
    auth = read_json(Path(run.env.get("XDG_DATA_HOME") or run.home / ".local/share", "opencode/auth.json"))
    if provider == "openai" and setting(auth, "openai", "type") == "oauth":
        raise CannotProxy("It is signed in with ChatGPT, which pinfold cannot proxy. Use an API key, or --upstream.")


CLIENT = Client("opencode", "opencode", "opencode", "npm install -g opencode-ai", _launch)
