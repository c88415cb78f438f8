"""Claude Code. The `env` of its settings files outranks the environment, and `--settings` outranks those files."""

from pathlib import Path
from typing import Any

from pinfold.cli.run.clients.base import (
    ANTHROPIC_URL,
    ENDLESS_WINDOW,
    FOLD_HEADER,
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    network_variables,
    parse_json,
    read_json,
    setting,
    table,
    take_option,
    whole_number,
)

_MANAGED = ("/etc/claude-code", "/Library/Application Support/ClaudeCode", "C:/Program Files/ClaudeCode")
_PROJECT_FILES = ("settings.json", "settings.local.json")
_CLOUDS = [f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "MANTLE", "GATEWAY")]
_MODELS = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))]
_ALWAYS = {
    # Its compaction is put out of reach, and not switched off, as it must still answer pinfold's own body limit.
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "1000000",
    "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "1000000",
    "CLAUDE_CODE_BLOCKING_LIMIT_OVERRIDE": str(ENDLESS_WINDOW),  # or it stops when the reported usage is high
    "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",  # marks its requests for a summary
}
# It compacts this far below a window, which is 200K but for the models that these globs match.
_COMPACTION_BUFFER, _USUAL_WINDOW = 33_000, 200_000
_LARGEST_STEP = 25_000  # tokens of one tool's result
_WINDOWS = dict.fromkeys(("*opus-4-[7-9]*", "*opus-[5-9]*", "*sonnet-[5-9]*", "*haiku-[5-9]*", "*fable-*"), 400_000)
_NOTICE = (
    "Behind any gateway, Claude Code skips your organisation's server-managed settings, if it has any, "
    "and turns Remote Control off."
)


def _launch(run: Invocation) -> Launch:
    given, args = take_option(run.args, "--settings")
    settings = _given_settings(run, given or "{}")
    in_force = merged(*map(read_json, _settings_files(run)), settings)
    own_env = {**run.env, **table(in_force, "env")}
    own = str(own_env.get("ANTHROPIC_BASE_URL") or ANTHROPIC_URL)
    managed = [Path(folder, "managed-settings.json") for folder in _MANAGED]
    for path in managed:
        if setting(read_json(path), "env", "ANTHROPIC_BASE_URL"):
            raise CannotProxy(f"{path} fixes its base URL. Ask whoever manages that file.")

    env = {"ANTHROPIC_BASE_URL": run.route.anthropic_url(own), **_ALWAYS}
    headers = own_env.get("ANTHROPIC_CUSTOM_HEADERS"), f"{FOLD_HEADER}: {_compaction_points(run, in_force, own_env)}"
    env["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(str(line).strip() for line in headers if line)
    # A repository's settings are left out: they must not choose who can read the user's calls.
    trusted = merged(read_json(_settings_files(run)[0]), settings, *map(read_json, managed))
    network = network_variables(table(trusted, "env"))
    env |= {name: f"{network[name]},127.0.0.1" for name in ("NO_PROXY", "no_proxy") if name in network}
    clouds = [name for name in _CLOUDS if str(own_env.get(name, "")).lower() in ("1", "true", "yes", "on")]
    if run.route.follows_client and clouds:
        raise CannotProxy(
            f"With {clouds[0]} it signs in to a cloud that pinfold cannot proxy. Unset it, or give --upstream."
        )
    if not run.route.follows_client:
        env |= dict.fromkeys(clouds, "")
        if run.route.key or not (own_env.get("ANTHROPIC_API_KEY") or own_env.get("ANTHROPIC_AUTH_TOKEN")):
            env["ANTHROPIC_AUTH_TOKEN"] = run.backend_key()
        if run.route.model:
            env |= dict.fromkeys(_MODELS, run.route.model)
    # It names a settings file in its advice on how to resume, and this one will be gone by then.
    if given or env.keys() & _variables_in_any_file(run):
        args = ["--settings", run.write("settings.json", merged(settings, {"env": env})), *args]
    return Launch(args, env, own, _NOTICE, network)


def _compaction_points(run: Invocation, settings: dict[str, Any], env: dict[str, Any]) -> str:
    """For each model, the size at which it would have compacted."""
    windows = {**_WINDOWS, "*": _USUAL_WINDOW}
    model = str(run.option("--model") or env.get("ANTHROPIC_MODEL") or settings.get("model")).lower()
    if model.endswith("[1m]"):
        windows = {**_WINDOWS, f"*{model.removesuffix('[1m]')}*": 10**6, "*": _USUAL_WINDOW}
    if chosen := whole_number(env.get("CLAUDE_CODE_AUTO_COMPACT_WINDOW") or settings.get("autoCompactWindow")):
        chosen = max(chosen, _USUAL_WINDOW // 2)  # its own least
        windows = {glob: min(chosen, size) if glob == "*" else chosen for glob, size in windows.items()}
    percent = whole_number(env.get("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE")) or 100
    points = {glob: (size - _COMPACTION_BUFFER) * min(percent, 100) // 100 for glob, size in windows.items()}
    # No setting lifts it past a model's own window. There the fold must come a step sooner, or it would compact first.
    most = {glob: (_USUAL_WINDOW if glob == "*" else 10**6) - _COMPACTION_BUFFER - _LARGEST_STEP for glob in points}
    points = {glob: min(point, most[glob]) for glob, point in points.items()}
    return ", ".join(f"{glob}={point}" for glob, point in points.items())


def _variables_in_any_file(run: Invocation) -> set[str]:
    above = [folder / ".claude" / name for folder in run.cwd.parents for name in _PROJECT_FILES]
    state = Path(run.env.get("CLAUDE_CONFIG_DIR") or run.home, ".claude.json")
    return {name for path in (*_settings_files(run), *above, state) for name in table(read_json(path), "env")}


def _given_settings(run: Invocation, given: str) -> dict[str, Any]:
    if given.lstrip().startswith("{"):
        return parse_json(given, "--settings")
    if not (run.cwd / given).is_file():
        raise CannotProxy(f"The settings file {given} does not exist.")
    return read_json(run.cwd / given)


def _settings_files(run: Invocation) -> list[Path]:
    """Claude Code's settings files: the user's, then the project's."""
    user = Path(run.env.get("CLAUDE_CONFIG_DIR") or run.home / ".claude")
    return [user / "settings.json", *(run.cwd / ".claude" / name for name in _PROJECT_FILES)]


CLIENT = Client("claude-code", "Claude Code", "claude", "npm install -g @anthropic-ai/claude-code", _launch)
