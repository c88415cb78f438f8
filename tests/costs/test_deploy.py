"""The files under deploy/ agree with the gateway, and pass Prometheus's own checks."""

import json
import re
import subprocess
from pathlib import Path

import yaml

from pinfold.api.server import DRAIN_SECONDS
from pinfold.gateway.settings import load_settings
from tests.support.bills import PRICES
from tests.support.needs import program

DEPLOY = Path(__file__).parents[2] / "deploy"


def promtool(*arguments):
    result = subprocess.run([program("promtool", "Prometheus"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_fires_when_it_should():
    promtool("test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_the_dashboards_queries_are_valid(tmp_path):
    panels = json.loads((DEPLOY / "grafana/pinfold.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_every_metric_that_they_name_is_served(serve):
    rig = serve(prices=PRICES)
    rig.agent().step()
    rig.agent().step()  # a turn's metrics are counted just after its reply
    served = set(re.findall(r"^pinfold_\w+", rig.http.get("/metrics").text, re.MULTILINE))
    for path in ("grafana/pinfold.json", "prometheus/alerts.yml"):
        assert set() < set(re.findall(r"pinfold_\w+", (DEPLOY / path).read_text())) <= served


def test_the_pods_probes_answer_and_it_has_time_to_drain(rig):
    pod = yaml.safe_load((DEPLOY / "kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert rig.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    assert container["ports"][0]["containerPort"] == load_settings(DEPLOY / "kubernetes/pinfold.toml").port
    assert pod["terminationGracePeriodSeconds"] > DRAIN_SECONDS
