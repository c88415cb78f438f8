"""The lines that close a run."""

import sys

import httpx2

from pinfold.cli.client import segment
from pinfold.cli.reading import one_line
from pinfold.cli.run.gateways import RunGateway


def lines(gateway: RunGateway) -> list[str]:
    http, origin = gateway.client.http, gateway.client.origin
    try:
        response = http.get(f"{origin}/api/v1/runs/{gateway.run}")
        if response.status_code == httpx2.codes.NOT_FOUND:  # a run is known only by its turns
            return ["No model call came through the gateway."]
        run, signing_in = response.raise_for_status().json(), ""
        if gateway.client.is_local or sys.stderr.isatty():  # else others may read this, and reach the gateway
            signing_in = "?sign-in=" + http.post(f"{origin}/api/v1/sign-ins").raise_for_status().json()["token"]
    except httpx2.HTTPError:  # the gateway has gone, or the key is no admin's
        return [f"The run's counts cannot be read. The inspector is at {origin}/ui/"]
    failed = f" ({run['failed']} failed)" if run["failed"] else ""
    counts = (
        f"{_counted(run['turns'], 'turn')}{failed}, {_counted(run['folds'], 'fold')}, "
        f"{_counted(run['rules'], 'rule')} held, {_counted(run['blocked'], 'call')} blocked."
    )
    only = f"conversations/{segment(run['conversations'][0])}" if len(run["conversations"]) == 1 else ""
    return [counts, *map(one_line, run["warnings"]), gateway.how_to_inspect(f"/ui/{only}{signing_in}")]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
