"""Serves the application: as the process's job, or in a thread."""

import ctypes
import gc
import json
import multiprocessing
import os
import platform
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from pinfold.api.app import create_app
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import load_settings
from pinfold.gateway.telemetry.observer import configure_logging

# ----------------------------------------------------------------------------------------------------------------------
# Settings of the whole process, for one that does nothing but serve.
#
# They save an ordinary turn no CPU. They are for turns beside a large request: the switch interval takes
# two fifths off the slowest of those (`benchmarks/speed.py folds`), and the allocator gives its memory back.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    gc.freeze()  # spares every later collection a walk over the imported modules
    gc.set_threshold(20_000)  # a turn makes thousands of objects, and no cycles
    # Beside a busy thread, a turn waits this long at each of its dozens of system calls. The default is 5 ms.
    sys.setswitchinterval(0.001)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Each thread would keep a heap as large as the largest body that it ever saw.
        mallopt(_M_ARENA_MAX, 1)
        # A large body's memory goes back to the system when it is freed. Left alone, these two rise to 64 and 32 MB.
        mallopt(_M_TRIM_THRESHOLD, 2**20)
        mallopt(_M_MMAP_THRESHOLD, 2**18)


# ----------------------------------------------------------------------------------------------------------------------
# Serves the application: as the process's job, or in a thread for the demo and for tests.

WORKER_FLAGS = "PINFOLD_WORKER_FLAGS"
DRAIN_SECONDS = 120
# Access logs would hold ids and search queries.
OPTIONS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "timeout_keep_alive": 75,
    "ws": "none",  # so that an attempt to open a WebSocket reaches the routes, as a GET
}


def worker_app() -> FastAPI:
    """Each worker process builds its own gateway, from the flags that `pinfold serve` was given."""
    configure_logging()
    tune_process()
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    return create_app(GatewayCore(load_settings(**json.loads(os.environ[WORKER_FLAGS]))))


def _end_with_supervisor() -> None:
    """A supervisor that is killed cannot stop its workers, and they would hold the port against a restart."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)  # as the supervisor would have, so turns in flight still finish


@contextmanager
def in_thread(app: ASGIApp, port: int = 0) -> Iterator[str]:
    """Serves on loopback while the block runs, and gives the origin."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=2, **OPTIONS))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RuntimeError("the server did not start")
                time.sleep(0.005)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
