"""What opencode and pi share. Each has many providers, so a plugin redirects its calls as they are made."""

import json
from collections.abc import Sequence
from pathlib import Path

from pinfold.cli.run.clients.base import ENDLESS_WINDOW, USE_UPSTREAM, CannotProxy, Invocation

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
