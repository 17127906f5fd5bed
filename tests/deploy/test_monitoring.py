"""A real Prometheus scrapes a real server, and evaluates the shipped dashboard and alerts."""

import contextlib
import json
import math
import re
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from support.folders import put_model, write
from support.metrics import metric
from support.programs import program, run
from support.refusals import refused
from support.server import ROOT, wait_until
from support.traffic import fill_of

pytestmark = pytest.mark.full

FOLDER = ROOT / "deploy/compose"
DASHBOARD = json.loads((FOLDER / "grafana/dashboards/onnxserve.json").read_text())
VARIABLES = {"$job": "onnxserve", "$model": ".*", "$__rate_interval": "1m"}


@pytest.fixture
def start_prometheus(own_address, start_program, tmp_path):
    """With the shipped config, but for its targets and its pace. Gives a caller of its API."""
    address = f"{own_address()}:9090"
    client = httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False)

    def ask(path, **params):
        reply = client.get(path, params=params)
        assert reply.is_success, (params, reply.text)
        return reply.json()["data"]

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return client.get(f"http://{address}/-/ready").is_success

    def start(*targets):
        config = YAML(typ="safe").load(FOLDER / "prometheus.yml")
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        config["rule_files"] = [str(FOLDER / each) for each in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        is_running = start_program(
            "prometheus",
            f"--config.file={write(tmp_path / 'prometheus.yml', json.dumps(config))}",
            f"--storage.tsdb.path={tmp_path / 'data'}",
            f"--web.listen-address={address}",
        )
        wait_until(lambda: is_running() and is_ready(), pause_s=0.1)
        return ask

    with client:
        yield start


def test_promtool_accepts_the_config_and_its_rules():
    assert "rules found" in run(program("promtool"), "check", "config", FOLDER / "prometheus.yml")


def test_each_alert_fires_when_it_should():
    cases = Path(__file__).with_name("alert_cases.yml")
    run(program("promtool"), "test", "rules", cases)
    alerts = re.findall(r"alert: (\w+)", (FOLDER / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', cases.read_text()))


def test_grafana_is_pointed_at_prometheus_and_the_dashboard(services):
    provisioning = FOLDER / "grafana/provisioning"
    (source,) = YAML(typ="safe").load(provisioning / "datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = YAML(typ="safe").load(provisioning / "dashboards/onnxserve.yml")["providers"]
    mounts = {each["target"]: each["source"] for each in services["grafana"]["volumes"]}
    assert mounts[provider["options"]["path"]] == str(FOLDER / "grafana/dashboards")


def test_every_query_and_rule_evaluates(start_server, start_prometheus, own_address, tmp_path):
    put_model(tmp_path / "models/m.onnx", 1)
    write(tmp_path / "models/broken.onnx", b"not a model")
    for name in ("spoilt", "gone"):
        put_model(tmp_path / f"models/{name}.onnx", 1)
    put_model(tmp_path / "models/apart.onnx", 1)
    write(tmp_path / "models/apart.yaml", "placement: process")
    tokens = write(tmp_path / "tokens", "secret")
    flags = (f"--admin-token-file={tokens}", f"--payload-log={tmp_path / 'payloads'}")
    server = start_server(tmp_path / "models", *flags)
    write(tmp_path / "models/spoilt.onnx", b"not a model")
    (tmp_path / "models/gone.onnx").unlink()
    tokens.unlink()
    wait_until(lambda: metric(server.http, "onnxserve_model_removed", model="gone"))
    wait_until(lambda: metric(server.http, "onnxserve_model_update", model="spoilt"))
    ask = start_prometheus(server.http_address, f"{own_address()}:8001")
    server.replace_worker()
    server.model_processes()[0].kill()
    sent = []

    def values(query):
        for variable, value in VARIABLES.items():
            query = query.replace(variable, value)
        return [float(each["value"][1]) for each in ask("/query", query=query)["result"]]

    def wait_for_values(query, are_enough=bool):
        """A scrape that takes longer than its interval hides every series until the next one."""
        try:
            wait_until(lambda: are_enough(values(query)), pause_s=0.1)
        except AssertionError as error:
            error.add_note(query)
            raise

    def sees_traffic():
        sent.extend(fill_of(server, client=each) for each in ("plain-json", "v2-grpc-raw"))
        with refused(404):
            fill_of(server, "absent")
        return any(values("rate(onnxserve_requests_total[1m])"))

    wait_until(sees_traffic, pause_s=0.1)
    wait_until(lambda: values("sum(onnxserve_requests_total)") == [len(sent)], pause_s=0.1)
    run(program("promtool"), "check", "metrics", input=server.http.get("/metrics").text)

    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            wait_for_values(target["expr"], lambda found: any(map(math.isfinite, found)))
            # A legend that names a label which the query drops would be blank.
            for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
                wait_for_values(
                    f"count by ({label}) ({target['expr']}) unless on ({label}) vector(1)"
                )
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert ask(f"/label/{label}/values", **{"match[]": name})

    def rules():
        return [rule for group in ask("/rules")["groups"] for rule in group["rules"]]

    raised = {"OnnxserveDown", "OnnxserveModelFailed", "OnnxserveWorkerRestarted"}
    raised |= {"OnnxserveUpdateFailed", "OnnxserveModelRemoved", "OnnxserveCredentialsUnusable"}
    raised.add("OnnxserveModelProcessRestarted")
    wait_until(lambda: {rule["name"] for rule in rules() if rule["alerts"]} == raised, pause_s=0.1)
    for rule in rules():
        assert rule["health"] == "ok", rule
        # A rule about a metric that does not exist is healthy too.
        for name in re.findall(r"onnxserve_\w+", rule["query"]):
            wait_for_values(name)
