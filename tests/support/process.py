"""`pinfold serve` as a real process, for tests that signal it, cap it or run several."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2

from tests.support.auditing import watch_for_this_test
from tests.support.rig import ADMIN_KEY, PATIENCE, as_owner, eventually


class Process:
    """Starts at once, and `with` waits until it is ready. `settings` become PINFOLD_* variables."""

    def __init__(self, upstream, database, *flags, **settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        self.http = self.client()
        self._folder = tempfile.TemporaryDirectory()
        self._database = database
        self._log = Path(self._folder.name, "log")
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
        variables |= {
            f"PINFOLD_{name.upper()}": str(value) for name, value in {"admin_key": ADMIN_KEY, **settings}.items()
        }
        flags = ["--upstream", upstream, "--database", database, "--port", str(self.port), *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pinfold", "serve", *flags],
                cwd=self._folder.name,
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that its workers can be ended with it
            )

    def __enter__(self):
        try:
            eventually(self.ready)
        except BaseException:
            self.__exit__()
            raise
        watch_for_this_test(self._database)
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log)  # pytest shows it if the test failed
        self.http.close()
        self._folder.cleanup()

    def ready(self):
        assert self.process.poll() is None, "the gateway exited"
        with suppress(httpx2.TransportError):
            return self.http.get("/readyz").is_success

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def client(self):
        """With connections of its own."""
        return httpx2.Client(base_url=self.origin, auth=as_owner, timeout=PATIENCE, trust_env=False)

    def read(self, path, **params):
        return self.http.get(f"/api/v1{path}", params=params).raise_for_status()

    def rows(self, path, **params):
        """Every page of a list."""
        rows = []
        while True:
            page = self.read(path, limit=1000, **params, **({"after": rows[-1]["id"]} if rows else {})).json()
            rows += page["data"]
            if not page["has_more"]:
                return rows
