"""Settings, from flags, then `PINFOLD_*` variables, then files, then `PINFOLD_DEFAULT_*` variables.

`load_settings` is for a server, which trusts the `pinfold.toml` of its folder. `user_settings` is for commands that are
run in other people's repositories, and never reads that file unless it is named.
"""

import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict
from pydantic_settings import SettingsError as SourceError

from pinfold.core.pin import Name, PinSpec
from pinfold.core.prices import Price
from pinfold.core.profile import PROFILES, Profile
from pinfold.store.database import parse_url
from pinfold.wire.api import ApiSetting

DEFAULT_TENANT = "default"
CONFIG_FILE = Path("pinfold.toml")
SHORTEST_ADMIN_KEY = 16
TENANT_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"


class SettingsError(Exception):
    """The message names the setting and the cause, and never repeats a value, which may be a key."""


def _base_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL such as http://127.0.0.1:8000/v1")
    if parts.username or parts.query:
        raise ValueError("it may hold no password or query; give the backend's key as its own setting")
    return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()


def _base_urls(given: str | list[str]) -> str | list[str]:
    if not given:
        raise ValueError("it needs at least one URL")
    return _base_url(given) if isinstance(given, str) else list(dict.fromkeys(map(_base_url, given)))


def _listed(value: Any) -> Any:
    """A variable holds a list as `a,b`, with or without JSON's brackets and quotes."""
    return [word for part in value.split(",") if (word := part.strip(" []\"'"))] if isinstance(value, str) else value


def _default_database() -> str:
    return f"sqlite:///{platformdirs.user_data_path('pinfold') / 'pinfold.db'}"


def _fit_for_admin(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if len(text) < SHORTEST_ADMIN_KEY or not (text.isascii() and text.isprintable()):
        raise ValueError(f"it needs {SHORTEST_ADMIN_KEY} ASCII characters or more, as from `openssl rand -hex 24`")
    return SecretStr(text)


def _fit_for_webhook(url: SecretStr) -> SecretStr:
    parts = urlsplit(url.get_secret_value().strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be a URL that starts with https:// or http://")
    return SecretStr(parts.geturl())


BaseUrl = Annotated[str, AfterValidator(_base_url)]
Words = Annotated[list[str], NoDecode, BeforeValidator(_listed)]
Window = Annotated[int, Field(ge=256, le=2**30)]


class BackendSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: Annotated[str | list[str], AfterValidator(_base_urls)] = Field(
        description="Its base URL, or a list of those of its replicas."
    )
    key: SecretStr | None = Field(default=None, description="As `upstream_key`.")
    api: ApiSetting = Field(default="chat", description="As `upstream_api`.")
    window: Window | None = Field(default=None, description="As `window`.")
    models: Words = Field(default=[], description="Names or globs. Without any, those that the backend lists.")

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url


class ConfiguredPin(PinSpec):
    tenant: str = Field(default=DEFAULT_TENANT, pattern=TENANT_PATTERN, description="Whose pin it is.")
    name: Name | None = Field(default=None, description="Keeps the pin's id and versions when its text changes.")


def _distinct(pins: list[ConfiguredPin]) -> list[ConfiguredPin]:
    names = [(pin.tenant, pin.name) for pin in pins if pin.name]
    if len(set(names)) < len(names):
        raise ValueError("two pins have the same name")
    return pins


Pins = Annotated[list[ConfiguredPin], AfterValidator(_distinct)]


class _PinsTable(BaseModel):
    pins: Pins


class PinFile(NamedTuple):
    """The pins of one file. Only a gateway that reads this file sends them, changes them or releases them."""

    path: Path | None
    """None for pins that were given in a variable or in code."""
    pins: Sequence[ConfiguredPin]
    project: str | None = None
    """Set if it was read as this project's own file, and not as settings."""
    tenant: str | None = None
    """For a project's file, the tenant of the run that read it."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PINFOLD_", env_ignore_empty=True, extra="forbid")

    upstream: BaseUrl = Field(default="http://127.0.0.1:8000/v1", description="The backend's base URL.")
    upstream_key: SecretStr | None = Field(
        default=None, description="Its key. Without one, and without gateway keys, the client's own is passed on."
    )
    upstream_api: ApiSetting = Field(
        default="chat", description="The API to speak to it: chat, messages, responses, or client for the client's own."
    )
    upstream_timeout: float = Field(default=600, gt=0, description="Seconds of silence from a backend.")
    note_timeout: float = Field(default=180, gt=0, description="Seconds for a fold's note. Then it goes without.")
    window: Window | None = Field(default=None, description="In tokens. Without it, the backend is asked.")
    backends: list[BackendSettings] = Field(default=[], description="Several backends, each for its own models.")
    prices: dict[str, Price] = Field(
        default={},
        description="By a model's name or a glob. For other models, an offline table of hosted APIs is used.",
    )

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8700, ge=0, le=65535, description="The port to listen on.")
    workers: int = Field(default=1, ge=1, description="Processes.")
    admin_key: Annotated[SecretStr, AfterValidator(_fit_for_admin)] | None = Field(
        default=None, description="For `/api/v1` and `/ui`. Without it, one is made and kept in the user's data folder."
    )
    allow_open: bool = Field(default=False, description="Listen beyond loopback, although generating needs no key.")
    allowed_hosts: Words = Field(
        default=[], description="Host names, besides loopback, at which a browser may generate without a key."
    )
    open_routes: Words = Field(
        default=[], description="Globs of backend routes to pass through. They get no pins and no log."
    )
    hosted_tools: Literal["refuse", "drop"] = Field(
        default="refuse", description="What to do with a provider's own tool that the backend lacks."
    )

    database: str = Field(
        default_factory=_default_database,
        repr=False,
        description="`sqlite:///FILE` or `postgresql://…`. Without it, `pinfold.db` in the user's data folder.",
    )
    retention_days: float | None = Field(
        default=None, gt=0, description="Erase conversations that have been idle for this long."
    )

    profile: str = Field(default="default", description="For requests that name none.")
    profiles: dict[str, Profile] = Field(
        default={}, validate_default=True, description="Changes to profiles, and new ones."
    )
    allowed_profiles: Words = Field(
        default=[], description="What `X-Pinfold-Profile` may choose. Without any, all but `off` and `observe`."
    )
    pins: Pins = Field(default=[], description="Registry pins, which only this file can change.")
    hold_hours: float = Field(default=24, gt=0, le=8760, description="How long a held call waits for its answer.")
    webhook: Annotated[SecretStr, AfterValidator(_fit_for_webhook)] | None = Field(
        default=None, description="A URL that gets a POST for each hold and each final block."
    )
    compressor: str | None = Field(
        default=None, description="An LLMLingua-2 model on the hub or in a folder, for prose."
    )
    embedder: str | None = Field(
        default=None,
        description="For recall by meaning: an ONNX model on the hub or in a folder, or `backend:MODEL`.",
    )

    max_body_mb: float = Field(default=64, gt=0, description="The largest request.")
    max_messages: int = Field(default=100_000, gt=0, description="The most messages in a request.")
    cache_mb: int = Field(default=512, ge=1, description="About the most that a process keeps of recent conversations.")

    _pin_files: tuple[PinFile, ...] = PrivateAttr(default=())
    _is_for_a_run: bool = PrivateAttr(default=False)

    @field_validator("database")
    @classmethod
    def _is_database_url(cls, url: str) -> str:
        parse_url(url)
        return url

    @field_validator("prices", mode="before")
    @classmethod
    def _has_whole_names(cls, given: Any) -> Any:
        """TOML reads `[prices.gpt-4.1]` as a table within a table."""
        for name, price in given.items() if isinstance(given, dict) else ():
            for rest, value in price.items() if isinstance(price, dict) else ():
                if isinstance(value, dict):
                    raise ValueError(f'put a name with a dot in quotes, as in [prices."{name}.{rest}"]')
        return given

    @field_validator("profiles", mode="before")
    @classmethod
    def _with_built_in(cls, given: Any) -> Any:
        """A table changes the built-in profile of its name, or starts from the one that its `policy` names."""
        if not isinstance(given, dict):
            return given
        profiles: dict[str, Any] = dict(PROFILES)
        for name, table in given.items():
            if isinstance(table, dict):
                start = PROFILES.get(name) or PROFILES.get(str(table.get("policy")), Profile())
                table = start.model_dump(exclude_unset=True) | table
            profiles[name] = table
        return profiles

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in (self.profile, *self.allowed_profiles):
            if name not in self.profiles:
                raise ValueError(f"there is no profile {name!r}; the profiles are {', '.join(self.profiles)}")
        return self

    @property
    def pin_files(self) -> tuple[PinFile, ...]:
        """Every source of configured pins. Their rules add up."""
        return (*self._pin_files, *([PinFile(None, self.pins)] if "pins" in self.model_fields_set else []))

    @property
    def configured_pins(self) -> list[ConfiguredPin]:
        return [pin for file in self.pin_files for pin in file.pins]

    @property
    def names_backend(self) -> bool:
        """Without one, a run and a program send each call where its client would have."""
        return bool({"upstream", "backends"} & self.model_fields_set)

    def for_one_user(self) -> Self:
        """These settings where whoever types also owns the tools, so that typed rules bind them all by default."""
        profiles = {
            name: profile
            if "bind_rules" in profile.model_fields_set
            else profile.model_copy(update={"bind_rules": "all"})
            for name, profile in self.profiles.items()
        }
        return self.model_copy(update={"profiles": profiles})

    @property
    def is_for_a_run(self) -> bool:
        return self._is_for_a_run

    def for_a_run(self) -> Self:
        """These settings for a run's own gateway, whose user may give it commands. No file or variable can say so."""
        copy = self.model_copy()
        copy._is_for_a_run = True
        return copy

    def with_pin_files(self, files: Sequence[PinFile]) -> Self:
        copy = self.model_copy()
        copy._pin_files = (*self._pin_files, *files)
        return copy

    def may_choose(self, name: str) -> bool:
        if name == self.profile or self.allowed_profiles:
            return name in (self.profile, *self.allowed_profiles)
        return self.profiles[name].mode == "apply"

    def all_backends(self) -> list[BackendSettings]:
        """`upstream` serves what no other backend does. With `backends` it is used only if it was given."""
        if self.backends and "upstream" not in self.model_fields_set:
            return self.backends
        last = BackendSettings(url=self.upstream, key=self.upstream_key, api=self.upstream_api, window=self.window)
        return [*self.backends, last]


def user_file() -> Path:
    """Where the user's own settings and pins go. It need not exist."""
    return platformdirs.user_config_path("pinfold") / CONFIG_FILE


def named_file(config: Path | None) -> Path | None:
    """The file that `--config` or its variable names."""
    named = config or os.environ.get("PINFOLD_CONFIG")
    return Path(named).expanduser() if named else None


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """A server's settings, from one file: the named one, else this folder's, else the user's own."""
    path = named_file(config) or next((path for path in (CONFIG_FILE, user_file()) if path.exists()), None)
    return _settings_from({located(path): read_toml(path)} if path else {}, flags)


def user_settings(config: Path | None = None, **flags: Any) -> Settings:
    """The user's settings, from their own file and, over that, a named one."""
    own = user_file()
    files = {located(own): read_toml(own) if own.exists() else {}}  # so that deleting it releases its pins
    if named := named_file(config):
        files[located(named)] = read_toml(named)
    return _settings_from(files, flags)


class _GivenSettings(Settings):
    """Settings that read no variable by themselves."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, init_settings: Any, **__: Any) -> Any:  # type: ignore[override]
        return (init_settings,)


def program_settings(keywords: dict[str, Any]) -> Settings:
    """The settings of a `pinfold.Gateway`: its keywords, over the variables, and no file.

    The variables that name a backend are for a server. Here they would send an SDK's calls, and its key, elsewhere.
    """
    with _explaining():
        variables = EnvSettingsSource(Settings)()
        for name in ("upstream", "upstream_key", "upstream_api", "backends"):
            variables.pop(name, None)
        settings = _GivenSettings(**variables | {name: value for name, value in keywords.items() if value is not None})
    needs_backend = settings.upstream_key or (settings.embedder or "").startswith("backend:")
    if needs_backend and not settings.names_backend:
        raise SettingsError("`upstream_key`, and an `embedder` on the backend, need `upstream` beside them")
    if keywords.get("retention_days") and not keywords.get("database"):
        raise SettingsError("`retention_days` needs `database` beside it, or it would erase the user's own log too")
    if any(pin.tenant != DEFAULT_TENANT for pin in settings.pins):
        raise SettingsError("pins: a program's calls have no `tenant`; give the pin a `user` or a `project`")
    return settings.for_one_user()


def located(path: Path) -> Path:
    """The path by which a file owns its pins. A link keeps its own name, as Kubernetes moves a config's target."""
    return path.parent.resolve() / path.name


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise SettingsError(f"{path}: {getattr(error, 'strerror', error)}") from None


def read_pins(path: Path, tables: Any) -> list[ConfiguredPin]:
    """Checks what a file has under `pins`."""
    with _explaining(f"{path}: "):
        return _PinsTable(pins=tables).pins


def _settings_from(files: dict[Path, dict[str, Any]], flags: dict[str, Any]) -> Settings:
    """A later file's setting replaces an earlier one's. A flag that is None was not given."""
    pin_files = [PinFile(path, read_pins(path, table.pop("pins", []))) for path, table in files.items()]
    from_files: dict[str, Any] = {}
    for table in files.values():
        for name in ("profiles", "prices"):  # tables of entries that each stand alone
            if isinstance(table.get(name), dict) and isinstance(from_files.get(name), dict):
                table[name] = from_files[name] | table[name]
        from_files |= table
    given = {name: value for name, value in flags.items() if value is not None}
    with _explaining():
        chosen = from_files | EnvSettingsSource(Settings)() | given
        defaults = EnvSettingsSource(Settings, env_prefix="PINFOLD_DEFAULT_")()  # an image's, or a compose file's
        if chosen.get("backends"):
            defaults.pop("upstream", None)  # it would stand beside them, and get every model that they do not name
        return Settings(**(defaults | chosen)).with_pin_files(pin_files)


@contextmanager
def _explaining(source: str = "") -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SettingsError(f"A PINFOLD_* variable must hold JSON: {error}") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'settings'}: {_cause(fault)}" for fault in error.errors())
        raise SettingsError(source + "; ".join(faults)) from None


def _cause(fault: Any) -> str:
    if fault["type"] != "extra_forbidden":
        return str(fault["msg"]).removeprefix("Value error, ")
    table, name = fault["loc"][0], fault["loc"][-1]
    if name not in Settings.model_fields:
        return "there is no such setting"
    heading = f"[[{table}]]" if table in ("pins", "backends") else f"[{table}.…]"
    return f"TOML makes a line below {heading} part of that table. Move `{name}` to the top of the file, above it"
