"""The lines that close a run."""

import httpx2

from pinfold.cli.client import segment
from pinfold.cli.run.gateways import RunGateway


def lines(gateway: RunGateway) -> list[str]:
    try:
        response = gateway.http.get(f"{gateway.origin}/api/v1/runs/{gateway.run}")
        if response.status_code == httpx2.codes.NOT_FOUND:  # a run is known only by its turns
            return ["No model call came through the gateway."]
        run = response.raise_for_status().json()
    except httpx2.HTTPError:  # the gateway has gone, or the key is no admin's
        return [f"The run's counts cannot be read. The inspector is at {gateway.origin}/ui/"]
    failed = f" ({run['failed']} failed)" if run["failed"] else ""
    counts = (
        f"{_counted(run['turns'], 'turn')}{failed}, {_counted(run['folds'], 'fold')}, "
        f"{_counted(run['rules'], 'rule')} held, {_counted(run['blocked'], 'call')} blocked."
    )
    only = f"conversations/{segment(run['conversations'][0])}" if len(run["conversations"]) == 1 else ""
    return [counts, gateway.how_to_inspect(f"/ui/{only}")]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
