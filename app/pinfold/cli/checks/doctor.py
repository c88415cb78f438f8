"""`pinfold doctor`"""

import asyncio
import logging
from typing import Annotated

import typer

from pinfold.cli.checks.doctor_checks import Diagnosis, check_up
from pinfold.cli.options import (
    FAILED_CHECK,
    AsJson,
    Config,
    DatabaseUrl,
    Upstream,
    UpstreamApi,
    Window,
    printable,
    setting_up,
)
from pinfold.cli.reading import print_json
from pinfold.gateway.settings import load_settings

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def command(
    upstream: Upstream = None,
    upstream_api: UpstreamApi = None,
    database: DatabaseUrl = None,
    window: Window = None,
    config: Config = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that each backend lists.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check what `pinfold serve` would run on, with three short model calls. Exits 1 if it could not serve."""
    logging.getLogger("pinfold").setLevel(logging.ERROR)  # the findings say the same
    with setting_up():
        settings = load_settings(config, upstream=upstream, upstream_api=upstream_api, database=database, window=window)

    async def run() -> list[Diagnosis]:
        findings = []
        async for finding in check_up(settings, model):
            findings.append(finding)
            if not as_json:
                _print(finding)
        return findings

    findings = asyncio.run(run())
    healthy = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": [finding._asdict() for finding in findings]})
    raise typer.Exit(0 if healthy else FAILED_CHECK)


def _print(finding: Diagnosis) -> None:
    status = typer.style(f"{finding.status:8}", fg=_COLOURS[finding.status])
    typer.echo(f"{status} {finding.check:16} {printable(finding.detail)}")
    if finding.fix:
        typer.echo(f"{'':25} Fix: {finding.fix}")
