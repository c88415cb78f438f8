"""A real llama.cpp server on loopback, with a model small enough for two cores."""

import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx2
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from tests.support.gguf_file import converted
from tests.support.needs import missing, program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")


class Llama:
    """`with Llama(window=1024) as llama:` serves the OpenAI API at `llama.url`, under the name `llama.model`."""

    def __init__(self, model=MODEL, window=1024, threads=1):
        self.model, self.window = model, window
        self._threads = threads  # they spin while they wait for each other, so on a busy machine one is fastest

    def __enter__(self):
        server = program("llama-server", "llama.cpp, from conda-forge or Homebrew")
        try:
            weights = converted(self.model)
        except (HfHubHTTPError, LocalEntryNotFoundError):
            missing(f"{self.model} could not be downloaded. Connect to the Hugging Face hub once.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/v1"
        flags = {
            "--model": weights,
            "--alias": self.model,
            "--host": "127.0.0.1",
            "--port": port,
            "--ctx-size": self.window,
            "--parallel": 1,
            "--threads": self._threads,
            "--chat-template-file": TEMPLATE,
        }
        command = [server, "--jinja", *(str(word) for flag in flags.items() for word in flag)]
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        self._process = subprocess.Popen(command, stdout=self._log, stderr=subprocess.STDOUT)
        try:
            self._wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def _wait(self):
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"{self.root}/health", trust_env=False).is_success:
                    return
            time.sleep(0.1)
        self._log.seek(0)
        raise RuntimeError(f"llama-server did not start:\n{self._log.read()[-4000:]}")
