"""How to drive each real coding agent without a terminal, offline, and in a home of its own."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from base64 import urlsafe_b64encode
from contextlib import suppress
from pathlib import Path

import httpx2

from pinfold.lab.scripted import MODEL, calling
from tests.support.chatgpt import ACCOUNT
from tests.support.rig import eventually

CLIENTS = Path(os.environ.get("TEST_CLIENTS", "")).resolve()
OWN_KEY = "the-users-own-key"
_LONGEST_SECONDS = 400


class Driver:
    """Runs one agent, through `pinfold run` if there are `options`. Its own settings always name `own_url`."""

    name = ""
    instruction_file = "AGENTS.md"

    def __init__(self, folder, own_url, options):
        self.home, self.work, self.options = folder / "home", folder / "work", options
        self.work.mkdir(parents=True)
        self.home.mkdir()
        programs = [CLIENTS / "node_modules/.bin", CLIENTS / "aider/bin", os.environ["PATH"]]
        self.env = {"PATH": os.pathsep.join(map(str, programs)), "HOME": str(self.home), "PWD": str(self.work)}
        # Should an agent try another host after all, the call ends at the stand-in.
        self.env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), own_url) | {"NO_PROXY": "127.0.0.1,localhost"}
        self.env |= {name: os.environ[name] for name in ["TIKTOKEN_CACHE_DIR"] if name in os.environ}
        self.config = {}
        self.configure(own_url)

    def write(self, name, content):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self.config[path] = content if isinstance(content, str) else json.dumps(content)
        path.write_text(self.config[path])

    def command(self, *args):
        through = [] if self.options is None else [sys.executable, "-m", "pinfold", "run", *self.options]
        return [*through, self.name, *map(str, args)]

    def start(self, *args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(self.command(*args), cwd=self.work, env=self.env, text=True, **pipes)

    def run(self, *args, typed=""):
        pipes = {"input": typed, "capture_output": True, "text": True, "timeout": _LONGEST_SECONDS}
        done = subprocess.run(self.command(*args), cwd=self.work, env=self.env, **pipes)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done

    def configure(self, own_url):
        """Writes the settings that a user of this agent would have."""
        raise NotImplementedError

    def delegate(self, task):
        """The replies with which the model hands a task to a sub-agent."""
        return []


class ClaudeCode(Driver):
    name, instruction_file = "claude", "CLAUDE.md"

    def configure(self, own_url):
        self.env |= {"ANTHROPIC_API_KEY": OWN_KEY, "ANTHROPIC_BASE_URL": own_url}
        self.env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        env = {"ANTHROPIC_BASE_URL": own_url, "ANTHROPIC_MODEL": MODEL}
        self.write(".claude/settings.json", {"env": env, "permissions": {"allow": ["Bash(cat:*)", "Read"]}})

    def ask(self, text, again=False):
        return self.run("-p", text, "--permission-mode", "default", *["--continue"] * again)

    def compact(self):
        self.ask("/compact", again=True)

    def read(self, path):
        return calling("Read", file_path=str(self.work / path))

    def delegate(self, task):
        return [calling("Agent", description="Look", prompt=task, subagent_type="Explore", run_in_background=False)]


class Codex(Driver):
    name = "codex"
    _CONFIG = """
        model = "{model}"
        model_provider = "own"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel = {{ exporter = "none", metrics_exporter = "none" }}
        model_providers.own = {{ name = "own", base_url = "{url}/v1", env_key = "OWN_KEY" }}
        [features]
        apps = false
        plugins = false
        remote_plugin = false
        daemon_auto_start = false
        daemon_updates = false
    """

    def configure(self, own_url):
        self.env["OWN_KEY"] = OWN_KEY
        self.write(".codex/config.toml", self._CONFIG.format(model=MODEL, url=own_url))

    def ask(self, text, again=False, *options):
        return self.run("exec", "--skip-git-repo-check", *options, *["resume", "--last"] * again, text)

    def compact(self):
        self.ask("How far are we?", True, "-c", "model_auto_compact_token_limit=1000")

    def read(self, path):
        return calling("exec_command", cmd=f"cat {path}")

    def delegate(self, task):
        def wait(body):
            return calling(
                "multi_agent_v1__wait_agent", targets=re.findall(r'"agent_id":"(.*?)"', body["messages"][-1]["content"])
            )

        return [calling("multi_agent_v1__spawn_agent", message=task), wait]


class CodexWithChatGpt(Codex):
    """Codex on its default model, whose tools are called from a script, with a sign-in that is made up."""

    def configure(self, own_url):
        def token(claims):
            return ".".join(
                urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") for p in ({}, claims, "none")
            )

        plan = {"chatgpt_plan_type": "pro", "chatgpt_account_id": ACCOUNT, "chatgpt_user_id": "nobody"}
        self.token = token({"exp": int(time.time()) + 10**6, "https://api.openai.com/auth": plan})
        tokens = {"id_token": self.token, "access_token": self.token, "refresh_token": "none", "account_id": ACCOUNT}
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.write(".codex/auth.json", {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": now})
        offline = [line for line in self._CONFIG.format(model="", url="").splitlines() if "model" not in line]
        self.write(".codex/config.toml", "\n".join([f'chatgpt_base_url = "{own_url}/backend-api/"', *offline]))
        self.env["CODEX_REFRESH_TOKEN_URL_OVERRIDE"] = f"{own_url}/oauth/token"

    def catalogue(self):
        listed = subprocess.run(
            ["codex", "debug", "models", "--bundled"], env=self.env, capture_output=True, check=True
        )
        return json.loads(listed.stdout)["models"]

    def read(self, path):
        return calling("exec", input=f'text(await tools.exec_command({{cmd: "cat {path}"}}))')


class Opencode(Driver):
    name = "opencode"

    def configure(self, own_url):
        off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        self.env |= {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}
        options = {"baseURL": f"{own_url}/v1", "apiKey": OWN_KEY}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {MODEL: {}}}
        config = {"provider": {"own": provider}, "enabled_providers": ["own"], "model": f"own/{MODEL}"}
        config["$schema"] = "https://opencode.ai/config.json"  # or it writes this in itself
        self.write(".config/opencode/opencode.json", config | {"share": "disabled", "snapshot": False})

    def ask(self, text, again=False):
        return self.run("run", *["--continue"] * again, typed=text)

    def compact(self):
        """By the route that its terminal's /compact calls."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with (
            self.start("serve", "--port", port) as server,
            httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=_LONGEST_SECONDS, trust_env=False) as http,
        ):

            def sessions():
                with suppress(httpx2.TransportError):
                    return [row["id"] for row in http.get("/session", timeout=30).json() if not row.get("parentID")]

            try:
                session = eventually(sessions, _LONGEST_SECONDS)[0]
                provider, _, model = http.get("/config").json()["model"].partition("/")
                http.post(
                    f"/session/{session}/summarize", json={"providerID": provider, "modelID": model}
                ).raise_for_status()
            finally:
                server.terminate()

    def read(self, path):
        return calling("bash", command=f"cat {path}", description="Read the log")

    def delegate(self, task):
        return [calling("task", description="Look", prompt=task, subagent_type="general")]


class Pi(Driver):
    name = "pi"

    def configure(self, own_url):
        self.env |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        models = [{"id": MODEL, "contextWindow": 32_768}]
        provider = {"baseUrl": f"{own_url}/v1", "api": "openai-completions", "apiKey": OWN_KEY, "models": models}
        self.write(".pi/agent/models.json", {"providers": {"own": provider}})
        settings = {"defaultProvider": "own", "defaultModel": MODEL, "compaction": {"keepRecentTokens": 2000}}
        self.write(".pi/agent/settings.json", settings)

    def ask(self, text, again=False):
        return self.run("-p", *["--continue"] * again, text)

    def compact(self):
        with self.start("--mode", "rpc", "--continue") as agent:
            print(json.dumps({"type": "compact"}), file=agent.stdin, flush=True)
            answer = next(event for event in map(json.loads, agent.stdout) if event.get("command") == "compact")
            agent.communicate()
        assert answer["success"], answer

    def read(self, path):
        return calling("bash", command=f"cat {path}")


class QwenCode(Driver):
    name, instruction_file = "qwen", "QWEN.md"

    def configure(self, own_url):
        self.env |= {"OPENAI_BASE_URL": f"{own_url}/v1", "OPENAI_API_KEY": OWN_KEY, "OPENAI_MODEL": MODEL}
        self.env["QWEN_USAGE_STATISTICS_ENABLED"] = "false"
        settings = {"general": {"enableAutoUpdate": False}, "privacy": {"usageStatisticsEnabled": False}}
        settings |= {"security": {"auth": {"selectedType": "openai"}}, "telemetry": {"enabled": False}}
        self.write(".qwen/settings.json", settings | {"$version": 4, "memory": {"enableManagedAutoMemory": False}})

    def ask(self, text, again=False):
        return self.run("-p", text, "--approval-mode", "auto-edit", "--allowed-tools", "agent", *["--continue"] * again)

    def compact(self):
        self.ask("/compress", again=True)

    def read(self, path):
        return calling("read_file", file_path=str(self.work / path))

    def delegate(self, task):
        return [calling("agent", description="Look", prompt=task, subagent_type="Explore", run_in_background=False)]


class Aider(Driver):
    """It has no tools, so its job is a long chat."""

    name = "aider"

    def configure(self, own_url):
        self.env |= {"OPENAI_API_KEY": OWN_KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        off = ("analytics", "check-update", "show-release-notes", "show-model-warnings", "git", "pretty")
        config = dict.fromkeys((*off, "fancy-input", "detect-urls"), False)
        self.write(".aider.conf.yml", config | {"model": f"openai/{MODEL}", "openai-api-base": f"{own_url}/v1"})
        # With the model described, aider does not fetch its list of models.
        described = {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": 10**6}
        self.write(".aider.model.metadata.json", {f"openai/{MODEL}": described})

    def chat(self, lines, *options):
        return self.run(*options, typed="".join(f"{line}\n" for line in [*lines, "/exit"]))
