"""The lab's bench, on a scripted backend in this process."""

import asyncio

import httpx

from pinfold.gateway.settings import Settings
from pinfold.lab.play import Bench


def bench_on(backend, **settings):
    return asyncio.run(Bench(Settings(**settings), httpx.ASGITransport(backend.app)).ready())
