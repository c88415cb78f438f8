"""A throw-away PostgreSQL cluster on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg

from tests.support.needs import missing

# The cluster outlives no test run, so it need not survive a power cut.
SETTINGS = {
    "listen_addresses": "'127.0.0.1'",
    "unix_socket_directories": "''",
    "fsync": "off",
    "shared_buffers": "32MB",
    "max_connections": "200",
}


def _binaries():
    """Debian keeps the server's programs off PATH, in a folder for each version."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).parent
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if not found:
        missing("PostgreSQL's initdb was not found. Install the server: apt install postgresql, or its equivalent.")
    return found[-1].parent


def _owner():
    """PostgreSQL refuses to run as root, so root runs it as `nobody`."""
    if os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Postgres:
    """`with Postgres() as postgres:` runs a cluster, and each `postgres.url()` is a new, empty database in it."""

    def __enter__(self):
        self._binaries, self._owner = _binaries(), _owner()
        self._numbers = itertools.count()
        self._folder = Path(tempfile.mkdtemp(prefix="pinfold-postgres-"))
        self._data = self._folder / "data"
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def url(self):
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def start(self):
        """Returns once it takes connections, on the same port as before."""
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")

    def stop(self, mode="fast"):
        """`fast` closes sessions as a restart does; `immediate` is a crash, with recovery at the next start."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    @contextmanager
    def silent(self):
        """It keeps its connections and answers nothing, as a hung host does."""
        server = psutil.Process(int((self._data / "postmaster.pid").read_text().split()[0]))
        server.suspend()  # first, so that it starts no new process
        processes = [server, *server.children()]
        try:
            for process in processes:
                process.suspend()
            yield
        finally:
            for process in processes:
                process.resume()

    def _url(self, database):
        return f"postgresql://pinfold@127.0.0.1:{self.port}/{database}"

    def _create(self):
        if self._owner:
            os.chown(self._folder, self._owner["user"], self._owner["group"])
        self._run("initdb", "--username=pinfold", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        with (self._data / "postgresql.conf").open("a") as config:
            config.writelines(f"{name} = {value}\n" for name, value in {**SETTINGS, "port": self.port}.items())

    def _run(self, name, *arguments):
        command = [self._binaries / name, "--pgdata", self._data, *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._owner)
        if done.returncode:
            log = self._folder / "log"
            raise RuntimeError(f"{name} failed:\n{done.stderr}{log.read_text() if log.exists() else ''}")
