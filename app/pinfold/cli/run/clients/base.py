"""What each client's module is given and gives back, and the set-up for a command that pinfold does not know."""

import json
import re
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pinfold.backends.server import NETWORK_VARIABLES

# ----------------------------------------------------------------------------------------------------------------------
# What each client's module is given, and what it gives back.

ENDLESS_WINDOW = 100_000_000
"""The window that clients are told of, so that they leave the folding to pinfold."""
FOLD_HEADER = "x-pinfold-fold-at"
"""Tells the gateway where the client would have compacted."""
USE_UPSTREAM = "Use a provider that speaks Chat Completions, Responses or Messages, or give --upstream."
OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"

_NO_KEY = "unused"
_STRING_OR_JSONC_EXTRA = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/|,(?=\s*[}\]])', re.S)


class CannotProxy(Exception):
    """The client's calls would not reach the gateway. The message says why, and what to do."""


@dataclass(frozen=True)
class GatewayRoute:
    """How a client reaches the gateway."""

    base: str
    key: str | None = None
    """The gateway's key, if it has keys."""
    models: tuple[str, ...] = ()
    """The backend's, as far as they are known."""
    follows_client: bool = False
    """The gateway has no backend of its own, and goes where the client would have gone."""

    @property
    def model(self) -> str | None:
        """The backend's model, where there is no doubt which."""
        return self.models[0] if len(self.models) == 1 else None

    def url(self, own: str = "") -> str:
        """The base URL, with its `/v1`, to use instead of the client's `own`."""
        if not self.follows_client:
            return f"{self.base}/v1"
        parts = urlsplit(own)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.username:
            raise CannotProxy("Its base URL must start with http:// or https://, and hold no password or query.")
        return f"{self.base}/{urlsafe_b64encode(own.encode()).decode().rstrip('=')}/v1"

    def anthropic_url(self, own: str = "") -> str:
        """The gateway's address for Anthropic's SDKs, which add the `/v1` themselves."""
        return self.url(own.rstrip("/") + "/v1").removesuffix("/v1")


@dataclass(frozen=True)
class Invocation:
    """One client's command line as the user gave it, and its surroundings."""

    args: list[str]
    env: Mapping[str, str]
    cwd: Path
    scratch: Path
    """A private folder that lasts for the run."""
    route: GatewayRoute

    @property
    def home(self) -> Path:
        return Path(self.env.get("HOME") or Path.home())

    def option(self, *names: str) -> str | None:
        return take_option(self.args, *names)[0]

    def backend_key(self, *variables: str) -> str:
        """The key for a gateway that has its own backend. A stored sign-in is never sent there."""
        return self.route.key or next(filter(None, map(self.env.get, variables)), _NO_KEY)

    def backend_model(self, asked: str | None) -> str:
        """The name of one of the backend's models, for a client that cannot start without one."""
        if model := asked or self.route.model:
            return model
        listed = f" It lists: {', '.join(self.route.models[:20])}." if self.route.models else ""
        raise CannotProxy(f"Name the backend's model, as in `pinfold run --model NAME`.{listed}")

    def write(self, name: str, value: Any) -> str:
        """Puts JSON in the scratch folder, and returns its path."""
        path = self.scratch / name
        path.write_text(json.dumps(value))
        return str(path)


class Launch(NamedTuple):
    args: list[str]
    env: dict[str, str]
    """The variables to set."""
    destination: str = "the provider of its model"
    """Where the client would have gone, to tell the user."""
    notice: str = ""
    """What else the user should know before it starts."""
    network: Mapping[str, str] = {}
    """The variables for proxies and certificates in the client's own files, which the gateway must follow too."""


class Client(NamedTuple):
    name: str
    """As the log has it."""
    title: str
    program: str
    install: str
    launch: Callable[[Invocation], Launch]


def take_option(args: Sequence[str], *names: str) -> tuple[str | None, list[str]]:
    """An option's last value, and the arguments without it."""
    values, rest = take_options(args, *names)
    return values[-1] if values else None, rest


def take_options(args: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """Every value of an option, written as `--name VALUE` or `--name=VALUE`, and the arguments without it."""
    options = list(takewhile(lambda word: word != "--", args))
    values, rest, words = [], [], iter(options)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else next(words, ""))
        else:
            rest.append(word)
    return values, [*rest, *args[len(options) :]]


def read_text(path: Path) -> str:
    """A client's config file, or nothing if there is none."""
    try:
        return path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    except (OSError, UnicodeDecodeError) as error:
        raise CannotProxy(f"{path} cannot be read as UTF-8 text: {error}.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, source: str) -> dict[str, Any]:
    """A JSON object, with the comments and trailing commas that clients allow in their settings."""
    try:
        value = json.loads(_STRING_OR_JSONC_EXTRA.sub(r"\1", _STRING_OR_JSONC_EXTRA.sub(r"\1", text)).strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise CannotProxy(f"{source} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CannotProxy(f"{source} must hold a JSON object.")
    return value


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in which later layers win, table by table."""
    result: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = merged(result[name], value) if both_tables else value
    return result


def network_variables(env: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(env[name]) for name in NETWORK_VARIABLES if env.get(name)}


def whole_number(value: Any) -> int | None:
    """A setting that counts tokens, which may be written as `200000`, `200k` or `1m`."""
    found = re.fullmatch(r"(\d{1,9})([km]?)", str(value).strip().lower())
    return int(found[1]) * {"": 1, "k": 10**3, "m": 10**6}[found[2]] if found else None


def setting(settings: Any, *path: str) -> Any:
    """The value at a path of names, or None."""
    for name in path:
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def table(settings: Any, name: str) -> dict[str, Any]:
    """A setting that holds names and their values."""
    if not isinstance(value := setting(settings, name) or {}, dict):
        raise CannotProxy(f"In its settings, `{name}` must hold names and their values.")
    return value


# ----------------------------------------------------------------------------------------------------------------------
# Any other command, which gets the variables that OpenAI's and Anthropic's SDKs and LiteLLM read.


def _launch_other(run: Invocation) -> Launch:
    openai = run.env.get("OPENAI_BASE_URL") or run.env.get("OPENAI_API_BASE") or OPENAI_URL
    anthropic = run.env.get("ANTHROPIC_BASE_URL") or ANTHROPIC_URL
    env = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), run.route.url(openai))
    env["ANTHROPIC_BASE_URL"] = run.route.anthropic_url(anthropic)
    if not run.route.follows_client:
        env |= {name: run.backend_key(name) for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")}
    return Launch(run.args, env, f"{openai} or {anthropic}")


OTHER = Client("other", "", "", "", _launch_other)
