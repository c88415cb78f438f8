"""pi, which takes an extension for one run with `--extension`."""

from pathlib import Path

from pinfold.cli.run.clients import plugins
from pinfold.cli.run.clients.base import Client, Invocation, Launch, merged, read_json, take_option

_SUBCOMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")  # these call no model


def _launch(run: Invocation) -> Launch:
    if run.args and run.args[0] in _SUBCOMMANDS:
        return Launch(run.args, {})
    extension = ["--extension", str(plugins.plugin_file("pi.mjs"))]
    if run.route.follows_client:
        plugins.check_provider(_provider(run))
        return Launch([*extension, *run.args], plugins.route_variable(run))
    asked, args = take_option(take_option(run.args, "--provider")[1], "--model")
    models = plugins.backend_models(run, asked)
    chosen = ["--provider", plugins.PROVIDER, "--model", models[0]]
    return Launch([*extension, *chosen, *args], plugins.route_variable(run, models))


def _provider(run: Invocation) -> object:
    if model := run.option("--model"):
        return run.option("--provider") or model.rpartition("/")[0]
    user = Path(run.option("--agent-dir") or run.env.get("PI_CODING_AGENT_DIR") or run.home / ".pi/agent")
    return merged(read_json(user / "settings.json"), read_json(run.cwd / ".pi/settings.json")).get("defaultProvider")


CLIENT = Client("pi", "pi", "pi", "npm install -g @earendil-works/pi-coding-agent", _launch)
