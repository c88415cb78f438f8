"""Tells which `pinfold run` a request belongs to.

Any client can be given a base URL, but not every one a header, so a run's id may also lead the path: `/runs/ID/v1/...`.
"""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

RUN_HEADER = "x-pinfold-run"

_PREFIX = re.compile(r"/runs/([A-Za-z0-9_-]{1,64})(?=/v1/|/healthz$)")


class RunInPath:
    """Moves a run's id from the path to its header."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if prefix := _PREFIX.match(scope.get("path", "")):
            scope = enter_run(scope, prefix[1], prefix[0])
        await self.app(scope, receive, send)


def enter_run(scope: Scope, run: str, prefix: str) -> Scope:
    """The request as part of a run, without `prefix` at the start of its path."""
    return {
        **scope,
        "path": scope["path"].removeprefix(prefix),
        "raw_path": scope["raw_path"].removeprefix(prefix.encode()),
        "headers": [*scope["headers"], (RUN_HEADER.encode(), run.encode())],
    }
