"""Qwen Code. Its system settings outrank all others, and a variable says where they are."""

import sys
from io import StringIO
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from pinfold.cli.run.clients.base import (
    ANTHROPIC_URL,
    ENDLESS_WINDOW,
    FOLD_HEADER,
    USE_UPSTREAM,
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    read_json,
    read_text,
    setting,
    table,
    take_option,
    whole_number,
)

_SYSTEM_PATH = "QWEN_CODE_SYSTEM_SETTINGS_PATH"
_SYSTEM_FOLDERS = {"darwin": "/Library/Application Support/QwenCode", "win32": "C:/ProgramData/qwen-code"}
_DEFAULT_URL = "https://dashscope.aliyuncs.com/compatible-mode/v1"
_PROTOCOLS = ("openai", "openai-responses", "anthropic")
_GENERATION = {"contextWindowSize": ENDLESS_WINDOW, "customHeaders": {"x-pinfold-conversation": "${session_id}"}}
_COMPACTION_PERCENT = 70  # it compacts at 85%, or 33,000 tokens below the window if that is less
_ALWAYS = {
    "outboundCorrelation": {"allowDynamicHeaderValues": True},  # lets it fill in the session's id
    "context": {"clearContextOnIdle": {"toolResultsThresholdMinutes": -1, "toolResultsTotalCharsThreshold": -1}},
}


def _launch(run: Invocation) -> Launch:
    folder = _SYSTEM_FOLDERS.get(sys.platform, "/etc/qwen-code")
    system_file = Path(run.env.get(_SYSTEM_PATH) or f"{folder}/settings.json")
    home, system = Path(run.env.get("QWEN_HOME") or run.home / ".qwen"), read_json(system_file)
    settings = merged(read_json(home / "settings.json"), read_json(run.cwd / ".qwen/settings.json"), system)
    own_env = {**table(settings, "env"), **_dotenv(run, home), **run.env}
    given_url, args = take_option(run.args, "--openai-base-url")
    own = given_url or own_env.get("OPENAI_BASE_URL") or setting(settings, "security", "auth", "baseUrl")
    env = {"OPENAI_BASE_URL": run.route.url(own or _DEFAULT_URL)}
    if run.route.follows_client:
        _check_sign_in(run.option("--auth-type") or setting(settings, "security", "auth", "selectedType"), own_env)
        if own_anthropic := own_env.get("ANTHROPIC_BASE_URL"):
            env["ANTHROPIC_BASE_URL"] = run.route.anthropic_url(own_anthropic)
    else:
        asked, args = take_option(take_option(args, "--auth-type")[1], "-m", "--model")
        env |= {"OPENAI_MODEL": run.backend_model(asked), "OPENAI_API_KEY": run.backend_key("OPENAI_API_KEY")}
        args = [*args, "--auth-type", "openai", "--model", env["OPENAI_MODEL"]]
    model = {"model": {"generationConfig": _generation(run, setting(settings, "model"))}}
    overrides = merged(system, _ALWAYS, model, {"modelProviders": _redirected_providers(run, settings)})
    env[_SYSTEM_PATH] = run.write("settings.json", overrides)
    env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"] = run.env.get(
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH", str(system_file.with_name("system-defaults.json"))
    )
    return Launch(args, env)


def _dotenv(run: Invocation, home: Path) -> dict[str, Any]:
    """The variables in the first `.env` file that Qwen Code would find, from the project upwards."""
    paths = [folder / name for folder in (run.cwd, *run.cwd.parents) for name in (".qwen/.env", ".env")]
    found = next((path for path in (*paths, home / ".env", run.home / ".env") if path.is_file()), None)
    return dict(dotenv_values(stream=StringIO(read_text(found)))) if found else {}


def _check_sign_in(kind: object, env: dict[str, Any]) -> None:
    kind = kind or ("gemini" if env.get("GEMINI_MODEL") or env.get("GOOGLE_MODEL") else "openai")
    if kind not in _PROTOCOLS or env.get("QWEN_OAUTH"):
        raise CannotProxy(
            f"pinfold cannot proxy its sign-in `{kind if kind not in _PROTOCOLS else 'qwen-oauth'}`. {USE_UPSTREAM}"
        )


def _redirected_providers(run: Invocation, settings: dict[str, Any]) -> dict[str, list[Any]]:
    """The user's models, each pointed at the gateway. Those that cannot be are left out of this run."""
    providers: dict[str, list[Any]] = {}
    for name, models in table(settings, "modelProviders").items():
        protocol = setting(settings, "providerProtocol", name) or name
        usable = run.route.follows_client and protocol in _PROTOCOLS and isinstance(models, list)
        providers[name] = [_redirected(run, protocol, model) for model in models] if usable else []
    return providers


def _redirected(run: Invocation, protocol: str, model: dict[str, Any]) -> dict[str, Any]:
    own = model.get("baseUrl")
    url = (
        run.route.anthropic_url(own or ANTHROPIC_URL) if protocol == "anthropic" else run.route.url(own or _DEFAULT_URL)
    )
    return merged(model, {"baseUrl": url, "generationConfig": _generation(run, model)})


def _generation(run: Invocation, model: Any) -> dict[str, Any]:
    """What to lay over a model's own `generationConfig`."""
    window = whole_number(setting(model, "generationConfig", "contextWindowSize"))
    point = str(window * _COMPACTION_PERCENT // 100) if window else f"{_COMPACTION_PERCENT}%"
    return merged(_GENERATION, {"customHeaders": {FOLD_HEADER: point}}) if run.route.follows_client else _GENERATION


CLIENT = Client("qwen-code", "Qwen Code", "qwen", "npm install -g @qwen-code/qwen-code", _launch)
