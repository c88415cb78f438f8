"""aider. Its .env files outrank the environment, and `--set-env` outranks those files."""

from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from pinfold.cli.run.clients.base import (
    ANTHROPIC_URL,
    ENDLESS_WINDOW,
    OPENAI_URL,
    USE_UPSTREAM,
    CannotProxy,
    Client,
    Invocation,
    Launch,
    merged,
    read_text,
    take_option,
)

# LiteLLM's providers that speak an API of pinfold's, with their default base URLs.
_PROVIDERS = {
    "openai": OPENAI_URL,
    "anthropic": ANTHROPIC_URL,
    "deepseek": "https://api.deepseek.com/beta",
    "openrouter": "https://openrouter.ai/api/v1",
    "groq": "https://api.groq.com/openai/v1",
    "xai": "https://api.x.ai/v1",
}
_GEMINI_ALIASES = ("gemini", "flash")


def _launch(run: Invocation) -> Launch:
    config, own_env = _own_settings(run)
    given_url, args = take_option(run.args, "--openai-api-base")
    asked = run.option("--model")
    if run.route.follows_client:
        _check_model(str(asked or own_env.get("AIDER_MODEL") or config.get("model") or ""), own_env)
        own = {name: _own_url(name, own_env) for name in _PROVIDERS}
        own["openai"] = (
            given_url or own_env.get("AIDER_OPENAI_API_BASE") or config.get("openai-api-base") or own["openai"]
        )
        urls = {name: run.route.url(url) for name, url in own.items()}
        urls["anthropic"] = run.route.anthropic_url(own["anthropic"].removesuffix("/v1/messages"))
        options = []
    else:
        urls = dict.fromkeys(_PROVIDERS, run.route.url()) | {"anthropic": run.route.anthropic_url()}
        model = f"openai/{run.backend_model(asked and asked.removeprefix('openai/'))}"
        args, options = take_option(args, "--model")[1], _backend_options(run, model)
    variables = {f"{name.upper()}_API_BASE": url for name, url in urls.items()} | {"OPENAI_BASE_URL": urls["openai"]}
    options += [f"--set-env={name}={url}" for name, url in variables.items()]
    options += [f"--openai-api-base={urls['openai']}", f"--max-chat-history-tokens={ENDLESS_WINDOW}"]
    env = {} if run.route.follows_client else {"AIDER_OPENAI_API_KEY": run.backend_key("OPENAI_API_KEY")}
    return Launch([*options, *args], env)


def _backend_options(run: Invocation, model: str) -> list[str]:
    """Options that name and describe the model, so that aider neither warns of its window nor fetches a list."""
    described = {model: {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": ENDLESS_WINDOW}}
    roles = [f"--{role}={model}" for role in ("model", "weak-model", "editor-model")]
    return [*roles, f"--model-metadata-file={run.write('models.json', described)}"]


def _own_url(provider: str, env: dict[str, Any]) -> str:
    names = f"{provider.upper()}_BASE_URL", f"{provider.upper()}_API_BASE"
    return str(next(filter(None, map(env.get, names)), _PROVIDERS[provider]))


def _check_model(model: str, env: dict[str, Any]) -> None:
    """Refuses a provider that cannot be proxied. Without a model, aider picks one by the keys that it finds."""
    provider = model.partition("/")[0] if "/" in model else "gemini" if model.startswith(_GEMINI_ALIASES) else ""
    if not model and not any(env.get(f"{name.upper()}_API_KEY") for name in _PROVIDERS):
        provider = "gemini" if env.get("GEMINI_API_KEY") else "vertex_ai" if env.get("VERTEXAI_PROJECT") else ""
    if provider and provider not in _PROVIDERS:
        raise CannotProxy(f"pinfold cannot proxy its provider `{provider}`. {USE_UPSTREAM}")


def _own_settings(run: Invocation) -> tuple[dict[str, Any], dict[str, Any]]:
    """aider's config and variables, from the home folder, the repository's root and the working folder."""
    root = next((folder for folder in (run.cwd, *run.cwd.parents) if (folder / ".git").exists()), run.cwd)
    folders, named_config, named_env = (run.home, root, run.cwd), run.option("-c", "--config"), run.option("--env-file")
    configs = [run.cwd / named_config] if named_config else [folder / ".aider.conf.yml" for folder in folders]
    env_files = [*(folder / ".env" for folder in folders), run.cwd / (named_env or ".env")]
    variables = [dotenv_values(stream=StringIO(read_text(path))) for path in env_files]
    return merged(*map(_read_yaml, configs)), merged(run.env, *variables)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(read_text(path)) or {})
    except (yaml.YAMLError, ValueError, TypeError):
        raise CannotProxy(f"{path} is not a valid YAML mapping.") from None


CLIENT = Client("aider", "aider", "aider", "uv tool install --python 3.12 aider-chat", _launch)
