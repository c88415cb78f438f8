#!/usr/bin/env python3
"""Checks the compose file: starts it, talks for several windows, restarts the gateway and reads the audit.

It needs Docker and nothing but Python's own library. It has a project and a port of its own, and removes its volumes.
"""

import json
import os
import socket
import subprocess
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

HERE = Path(__file__).resolve().parent
FILES = (HERE.parents[1] / "docker-compose.yml", HERE / "compose.yml")
CONVERSATION = "compose-check"
TURNS = 24  # on each side of the restart


def expect(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"Failed: {fault}")


def check(origin: str, admin_key: str, restart: Callable[[], object]) -> None:
    """The client's half. `restart` returns once the gateway is ready again."""
    http = build_opener(ProxyHandler({}))

    def call(path: str, body: object = None) -> Any:
        headers = {"content-type": "application/json", "x-pinfold-conversation": CONVERSATION}
        if path.startswith("/api/"):
            headers["authorization"] = f"Bearer {admin_key}"
        request = Request(origin + path, json.dumps(body).encode() if body else None, headers)
        try:
            response = http.open(request, timeout=120)
        except HTTPError as refusal:
            response = refusal
        with response:
            text = response.read().decode()
        expect(response.status == 200, f"{path} answered {response.status}: {text}")
        return json.loads(text)

    model = call("/v1/models")["data"][0]["id"]
    messages = [{"role": "system", "content": "You watch a build."}]
    for turn in range(2 * TURNS):
        if turn == TURNS:
            restart()
        lines = (f"linked src/part_{turn}/unit_{unit}.c in {turn * unit} ms" for unit in range(30))
        messages.append({"role": "user", "content": "\n".join(["Any errors here?", *lines])})
        reply = call("/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 64})
        messages.append(reply["choices"][0]["message"])

    turns = call(f"/api/v1/conversations/{CONVERSATION}/turns?limit=1000")["data"]
    last, resumed = turns[-1], turns[min(TURNS, len(turns) - 1)]
    expect(len(turns) == 2 * TURNS, f"the log has {len(turns)} turns of {2 * TURNS}")
    expect(resumed["parent"] == turns[TURNS - 1]["id"], "the conversation did not go on after the restart")
    expect(last["tokens_received"] > 3 * last["window"], "the conversation is under three windows long")
    (pin,) = tomllib.loads((HERE / "pinfold.toml").read_text())["pins"]
    expect(pin["text"] in json.dumps(call(f"/api/v1/turns/{last['id']}/sent")), "the file's pin was not sent")
    audit = call(f"/api/v1/conversations/{CONVERSATION}/audit")
    expect(all(audit[name]["ok"] for name in ("presence", "attribution", "replay")), f"the audit says {audit}")
    # A backend that the compose file added beside the file's own would get this model, and is not running.
    call("/v1/chat/completions", {"model": "unlisted", "messages": messages[:2]})
    print(f"Passed: {len(turns)} turns, {last['tokens_received']} tokens in a window of {last['window']}.")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Neither the shell's settings nor those of a .env file may point the check at a real backend.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    variables = {"GATEWAY_TARGET": "slim", **variables, "PINFOLD_PORT": str(port)}
    flags = ["--project-name=pinfold-check", f"--env-file={os.devnull}", *(f"--file={file}" for file in FILES)]

    def compose(*words: str, **options: Any) -> Any:
        return subprocess.run(["docker", "compose", *flags, *words], env=variables, check=True, **options).stdout

    def restart() -> None:
        compose("restart", "--no-deps", "gateway")
        compose("up", "--wait", "gateway")

    try:
        compose("up", "--build", "--wait", "gateway", "scripted")
        key = compose("exec", "-T", "gateway", "pinfold", "key", "admin", stdout=subprocess.PIPE, text=True)
        check(f"http://127.0.0.1:{port}", key.strip(), restart)
    except BaseException:
        compose("logs")
        raise
    finally:
        compose("down", "--volumes")


if __name__ == "__main__":
    main()
