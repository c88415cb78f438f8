"""The compose file and the image's context, as far as they can be checked without building an image."""

import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import psycopg
import pytest
import yaml

from pinfold.gateway.settings import load_settings
from tests.support.needs import program
from tests.support.rig import eventually

ROOT = Path(__file__).parents[2]
CHECK = ROOT / "deploy/check"
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def service(file, name):
    return yaml.safe_load(file.read_text())["services"][name]


def gateway_variables():
    """What the gateway's container is given when the user has set nothing."""
    given = service(ROOT / "docker-compose.yml", "gateway")["environment"]
    return {name: re.sub(r"\$\{\w+:-(.*)\}", r"\1", value) for name, value in given.items() if value}


@pytest.fixture
def in_container(monkeypatch, tmp_path):
    """Loads the settings with the variables of the `full` image and the compose file, and this mounted text."""
    for name, value in (dict(re.findall(r"(PINFOLD_\w+)=(\S+)", DOCKERFILE)) | gateway_variables()).items():
        monkeypatch.setenv(name, value)

    def load(text):
        (tmp_path / "pinfold.toml").write_text(text)
        return load_settings(tmp_path / "pinfold.toml")

    return load


def addresses(settings):
    return [backend.url for backend in settings.all_backends()]


def test_the_mounted_file_overrides_the_defaults_and_a_users_variable_overrides_the_file(in_container, monkeypatch):
    plain = in_container("")
    assert addresses(plain) == ["http://vllm:8000/v1"] and plain.database.startswith("postgresql://")
    assert plain.allow_open and plain.allowed_hosts == ["gateway"] and plain.embedder and plain.compressor

    own = {"upstream": "http://own.test/v1", "database": "sqlite:////data/own.db", "embedder": "", "compressor": ""}
    text = "".join(f'{name} = "{value}"\n' for name, value in own.items()) + "allow_open = false\nallowed_hosts = []"
    mounted = in_container(text)
    assert {name: getattr(mounted, name) for name in own} == own and not (mounted.allow_open or mounted.allowed_hosts)
    assert addresses(in_container('[[backends]]\nurl = "http://own.test/v1"')) == ["http://own.test/v1"]

    monkeypatch.setenv("PINFOLD_UPSTREAM", "http://shell.test/v1")
    assert addresses(in_container(text)) == ["http://shell.test/v1"]


def reaches_the_image(path):
    """By Docker's rule: the last line that matches the path, or a folder above it, decides."""
    verdict = True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.+)?", path):
            verdict = line.startswith("!")
    return verdict


def test_the_image_gets_all_the_source_and_no_stray_key_or_log():
    command = [program("git", "git"), "ls-files", "app", "migrations", "pyproject.toml", "README.md"]
    source = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert source and [path for path in source if not reaches_the_image(path)] == []
    strays = [
        ".env",
        "prod.env",
        "pinfold.db",
        "pinfold.db-wal",
        "log.sqlite3",
        "admin.key",
        "pinfold.toml",
        "key.json",
    ]
    folders = ["", "app/", "app/pinfold/", "app/pinfold/api/inspector/static/", "migrations/versions/"]
    assert [folder + name for folder in folders for name in strays if reaches_the_image(folder + name)] == []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(command, folder, variables, port, route):
    def is_ready():
        assert process.poll() is None, f"{command} exited"
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}{route}", trust_env=False).is_success

    with subprocess.Popen(command, cwd=folder, env={**variables, "PINFOLD_PORT": str(port)}) as process:
        try:
            eventually(is_ready)
            yield
        finally:
            process.terminate()


def test_the_compose_check_passes_against_the_same_commands_as_plain_processes(postgres, tmp_path):
    """Only the hosts, the ports and the folder differ from those in the containers."""
    backend_port, port, database = free_port(), free_port(), postgres.url()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    variables |= gateway_variables() | {"XDG_DATA_HOME": str(tmp_path), "PINFOLD_HOST": "127.0.0.1"}
    no_vllm = f"http://127.0.0.1:{backend_port}/absent/v1"
    variables |= {"PINFOLD_DEFAULT_DATABASE": database, "PINFOLD_DEFAULT_UPSTREAM": no_vllm}
    mounted = (CHECK / "pinfold.toml").read_text().replace("scripted:8000", f"127.0.0.1:{backend_port}")
    (tmp_path / "pinfold.toml").write_text(mounted)
    assert 'ENTRYPOINT ["pinfold"]\nCMD ["serve"]' in DOCKERFILE
    pinfold = [sys.executable, "-m", "pinfold"]
    backend = [sys.executable, *service(CHECK / "compose.yml", "scripted")["entrypoint"][1:]]

    with started(backend, tmp_path, variables, backend_port, "/v1/models"), ExitStack() as gateway:

        def restart():
            gateway.close()
            gateway.enter_context(started([*pinfold, "serve"], tmp_path, variables, port, "/readyz"))

        restart()
        key = subprocess.check_output([*pinfold, "key", "admin"], cwd=tmp_path, env=variables, text=True).strip()
        script = runpy.run_path(str(CHECK / "run.py"))
        script["check"](f"http://127.0.0.1:{port}", key, restart)

    with psycopg.connect(database) as connection:
        assert connection.execute("SELECT count(*) FROM turns").fetchone() == (2 * script["TURNS"] + 1,)
