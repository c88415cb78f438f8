"""opencode and pi. Each has many providers, so a plugin redirects its calls."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pinfold.cli.run.clients.base import (
    ENDLESS_WINDOW,
    USE_UPSTREAM,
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

# ----------------------------------------------------------------------------------------------------------------------
# What opencode and pi share. Each has many providers, so a plugin redirects its calls as they are made.

PROVIDER = "pinfold"

# The starts of the names of providers with an API or a sign-in of their own.
_UNPROXIED = ("google", "amazon-bedrock", "azure", "github-copilot", "openai-codex")


def plugin_file(name: str) -> Path:
    return Path(__file__).with_name(name)


def route_variable(run: Invocation, models: Sequence[str] = ()) -> dict[str, str]:
    """What `redirect.mjs` reads."""
    route = {"base": run.route.base, "followsClient": run.route.follows_client, "window": ENDLESS_WINDOW}
    key = {} if run.route.follows_client else {"key": run.backend_key("OPENAI_API_KEY")}
    return {"PINFOLD_ROUTE": json.dumps({**route, **key, "models": list(models)})}


def check_provider(provider: object) -> None:
    if isinstance(provider, str) and provider.startswith(_UNPROXIED):
        raise CannotProxy(f"pinfold cannot proxy its provider `{provider}`. {USE_UPSTREAM}")


def backend_models(run: Invocation, asked: str | None) -> list[str]:
    """The models to offer under PROVIDER, the one to start with first. `asked` may name any provider."""
    if asked and asked not in run.route.models:
        unprefixed = asked.partition("/")[2]
        asked = unprefixed if unprefixed in run.route.models else asked.removeprefix(f"{PROVIDER}/")
    return list(dict.fromkeys([run.backend_model(asked), *run.route.models]))


# ----------------------------------------------------------------------------------------------------------------------
# opencode, which lays OPENCODE_CONFIG_CONTENT over its config files.

_CONTENT = "OPENCODE_CONFIG_CONTENT"


def _launch_opencode(run: Invocation) -> Launch:
    if "--pure" in run.args or run.env.get("OPENCODE_PURE"):
        raise CannotProxy("With --pure it would not load the plugin that points it at pinfold. Leave that out.")
    if run.args[:1] == ["attach"] or run.option("--attach"):
        raise CannotProxy("The server that it attaches to makes the model calls. Use `pinfold run opencode serve`.")
    config, args = parse_json(run.env.get(_CONTENT, ""), _CONTENT), run.args
    config["plugin"] = [*(config.get("plugin") or []), plugin_file("opencode.mjs").as_uri()]
    if run.route.follows_client:
        _check_sign_in(run, config)
    else:
        asked, args = take_option(args, "-m", "--model")
        config = merged(config, _backend_provider(run, backend_models(run, asked)))
    # Its compaction stays on, as it must still answer pinfold's own body limit. The plugin has folds come before it.
    env = {_CONTENT: json.dumps(config), "OPENCODE_DISABLE_PRUNE": "1"}
    return Launch(args, env | route_variable(run))


def _backend_provider(run: Invocation, models: list[str]) -> dict[str, Any]:
    options = {"baseURL": run.route.url(), "apiKey": run.backend_key("OPENAI_API_KEY")}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {name: {} for name in models}}
    return {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        **dict.fromkeys(("model", "small_model"), f"{PROVIDER}/{models[0]}"),
    }


def _check_sign_in(run: Invocation, content: dict[str, Any]) -> None:
    folders = Path(run.env.get("XDG_CONFIG_HOME") or run.home / ".config", "opencode"), run.cwd
    files = [read_json(folder / name) for folder in folders for name in ("opencode.json", "opencode.jsonc")]
    provider = str(run.option("-m", "--model") or merged(*files, content).get("model", "")).partition("/")[0]
    check_provider(provider)
    auth = read_json(Path(run.env.get("XDG_DATA_HOME") or run.home / ".local/share", "opencode/auth.json"))
    if provider == "openai" and setting(auth, "openai", "type") == "oauth":
        raise CannotProxy("It is signed in with ChatGPT, which pinfold cannot proxy. Use an API key, or --upstream.")


OPENCODE = Client("opencode", "opencode", "opencode", "npm install -g opencode-ai", _launch_opencode)


# ----------------------------------------------------------------------------------------------------------------------
# pi, which takes an extension for one run with `--extension`.

_SUBCOMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")  # these call no model


def _launch_pi(run: Invocation) -> Launch:
    if run.args and run.args[0] in _SUBCOMMANDS:
        return Launch(run.args, {})
    extension = ["--extension", str(plugin_file("pi.mjs"))]
    if run.route.follows_client:
        check_provider(_provider(run))
        return Launch([*extension, *run.args], route_variable(run))
    asked, args = take_option(take_option(run.args, "--provider")[1], "--model")
    models = backend_models(run, asked)
    chosen = ["--provider", PROVIDER, "--model", models[0]]
    return Launch([*extension, *chosen, *args], route_variable(run, models))


def _provider(run: Invocation) -> object:
    if model := run.option("--model"):
        return run.option("--provider") or model.rpartition("/")[0]
    user = Path(run.option("--agent-dir") or run.env.get("PI_CODING_AGENT_DIR") or run.home / ".pi/agent")
    return merged(read_json(user / "settings.json"), read_json(run.cwd / ".pi/settings.json")).get("defaultProvider")


PI = Client("pi", "pi", "pi", "npm install -g @earendil-works/pi-coding-agent", _launch_pi)
