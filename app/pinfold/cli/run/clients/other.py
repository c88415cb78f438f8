"""Any other command, which gets the variables that OpenAI's and Anthropic's SDKs and LiteLLM read."""

from pinfold.cli.run.clients.base import ANTHROPIC_URL, OPENAI_URL, Client, Invocation, Launch


def _launch(run: Invocation) -> Launch:
    openai = run.env.get("OPENAI_BASE_URL") or run.env.get("OPENAI_API_BASE") or OPENAI_URL
    anthropic = run.env.get("ANTHROPIC_BASE_URL") or ANTHROPIC_URL
    env = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), run.route.url(openai))
    env["ANTHROPIC_BASE_URL"] = run.route.anthropic_url(anthropic)
    if not run.route.follows_client:
        env |= {name: run.backend_key(name) for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")}
    return Launch(run.args, env, f"{openai} or {anthropic}")


CLIENT = Client("other", "", "", "", _launch)
