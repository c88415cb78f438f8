"""Tells which `pinfold run` a request belongs to, and that run's project.

Any client can be given a base URL, but not every one a header, so both may also lead the path: `/runs/ID/v1/...`, or
`/runs/ID/projects/NAME/v1/...` with the name in URL-safe base64.
"""

import re
from base64 import urlsafe_b64decode

from starlette.types import ASGIApp, Receive, Scope, Send

RUN_HEADER = "x-pinfold-run"
PROJECT_HEADER = "x-pinfold-project"

_ENTERED = "pinfold.in_run"
_BASE64 = r"(?:[\w-]{4})*(?:[\w-]{2,3})?"
_PREFIX = re.compile(rf"/runs/([\w-]{{1,64}})(?:/projects/({_BASE64}))?(?=/v1/|/healthz$)", re.ASCII)


class RunInPath:
    """Moves a run's id and project from the path to their headers."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if prefix := _PREFIX.match(scope.get("path", "")):
            project = urlsafe_b64decode(f"{prefix[2] or ''}==").decode(errors="replace")
            scope = enter_run(scope, prefix[1], project, prefix[0])
        await self.app(scope, receive, send)


def enter_run(scope: Scope, run: str, project: str, prefix: str) -> Scope:
    """The request as part of a run, without `prefix` at the start of its path.

    A request enters one run only. Nothing that the agent adds to its headers or its path can name another project.
    """
    named = {RUN_HEADER: run, PROJECT_HEADER: project}
    added = {} if scope.get(_ENTERED) else {name.encode(): value.encode() for name, value in named.items() if value}
    return {
        **scope,
        _ENTERED: True,
        "path": scope["path"].removeprefix(prefix),
        "raw_path": scope["raw_path"].removeprefix(prefix.encode()),
        "headers": [*(header for header in scope["headers"] if header[0] not in added), *added.items()],
    }
