"""Measures pinfold beside LiteLLM's proxy, in one run. Usage: python benchmarks/beside_litellm.py LITELLM

LITELLM is the path of the `litellm` command, from `pip install 'litellm[proxy]'` in an environment of its own.
LiteLLM keeps no log here. pinfold writes every turn to SQLite, and flushes it twice.
"""

import asyncio
import json
import shlex
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from harness import KEY, SERVERS, Conversation, started, together

SIZES = {"1K": 4_000, "30K": 120_000, "100K": 400_000}  # tokens: bytes
ROUNDS, TURNS, AT_ONCE = 15, 10, 16
# Without these, LiteLLM fetches tables from the internet as it starts.
LOCAL_TABLES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


def litellm_command(program, upstream, folder):
    route = {"model": "hosted_vllm/m", "api_base": f"{upstream}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "m", "litellm_params": route}],
        "litellm_settings": {"telemetry": False, "disable_hf_tokenizer_download": True},
        "general_settings": {"master_key": KEY},
    }
    Path(folder, "litellm.yaml").write_text(json.dumps(config))
    variables = [f"HOME={folder}", "HF_HUB_OFFLINE=1", "AWS_EC2_METADATA_DISABLED=true"]
    variables += [f"LITELLM_LOCAL_{table}=True" for table in LOCAL_TABLES]
    flags = ["--config", f"{folder}/litellm.yaml", "--host", "127.0.0.1"]
    return f"{shlex.join(['env', '-i', *variables, program, *flags])} --port {{port}}"


def report(name, figures):
    ours, theirs = figures["pinfold"], figures["LiteLLM"]
    print(f"{name:42} pinfold {ours:7.1f}   LiteLLM {theirs:7.1f}   ratio {ours / theirs:5.2f}", flush=True)


async def added_milliseconds(backend, proxies, size):
    """The servers take turns, so that the machine's drift reaches all alike."""
    servers = {"direct": backend, **proxies}
    times = {name: [] for name in servers}
    for _ in range(ROUNDS):
        for name, server in servers.items():
            times[name] += await (await Conversation.begun(server, size)).turns(server, TURNS)
    return {name: median(times[name]) - median(times["direct"]) for name in proxies}


async def turns_a_second(server, size):
    conversations = [await Conversation.begun(server, size) for _ in range(AT_ONCE)]
    _, seconds = await together(each.turns(server, TURNS) for each in conversations)
    return AT_ONCE * TURNS / seconds


async def measure(program):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        backend = stack.enter_context(started(f"{SERVERS} backend {{port}} 262144"))
        serve = f"-m pinfold serve --port {{port}} --upstream {backend.origin} --database sqlite:///{folder}/log.db"
        commands = {
            "pinfold": f"{shlex.quote(sys.executable)} {serve}",
            "LiteLLM": litellm_command(program, backend.origin, folder),
        }
        proxies, start_seconds = {}, {}
        for name, command in commands.items():
            began = time.perf_counter()
            proxies[name] = stack.enter_context(started(command))
            start_seconds[name] = time.perf_counter() - began
        report("seconds to start", start_seconds)
        for label, size in SIZES.items():
            report(f"added ms a turn, {label} tokens", await added_milliseconds(backend, proxies, size))
            rates = {name: await turns_a_second(server, size) for name, server in proxies.items()}
            report(f"turns a second, {AT_ONCE} at once, {label} tokens", rates)
        report("resident MB", {name: server.megabytes() for name, server in proxies.items()})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(measure(str(Path(sys.argv[1]).absolute())))
