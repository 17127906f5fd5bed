"""The compose file and the workflow, as their own tools read them."""

import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support.folders import put_model, ready
from support.programs import program, run
from support.server import ROOT

pytestmark = pytest.mark.full

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_compose_starts_one_server_unless_asked_for_more():
    assert run(program("docker-compose"), "config", "--services", cwd=ROOT).split() == ["onnxserve"]


@pytest.mark.parametrize("models", [[], ["m"]], ids=["empty", "filled"])
def test_its_command_serves_the_demo_and_the_folder(services, start_server, tmp_path, models):
    service = services["onnxserve"]
    (target,) = [v["target"] for v in service["volumes"] if v.get("source") == str(ROOT / "models")]
    for name in models:
        put_model(tmp_path / f"{name}.onnx", 1)
    server = start_server(*[tmp_path if each == target else each for each in service["command"]])
    assert ready(server) == {(name, 1) for name in ["iris", *models]}


def test_its_servers_answer_to_the_services_names_and_no_other(services, start_server):
    servers = {name: each for name, each in services.items() if each["image"] == "onnxserve"}
    (hosts,) = {each["environment"]["ONNXSERVE_ALLOWED_HOST"] for each in servers.values()}
    http = start_server("--demo", env={"ONNXSERVE_ALLOWED_HOST": hosts}).http
    for name in (*servers, "balancer", "localhost", "other.test"):
        reply = http.get("/metrics", headers={"host": f"{name}:8001"})
        assert reply.status_code == (403 if name == "other.test" else 200)


def test_every_file_is_mounted_and_every_port_is_on_loopback(services):
    mounted = set()
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        mounted |= {Path(each["source"]) for each in service["volumes"] if "source" in each}
    assert all(path.exists() for path in mounted - {ROOT / "models"})
    for path in (ROOT / "deploy/compose").rglob("*.*"):
        assert mounted & {path, *path.parents}, path


def test_the_balancer_and_prometheus_name_every_server(services):
    servers = {name for name, service in services.items() if service["image"] == "onnxserve"}
    balancer = (ROOT / "deploy/compose/haproxy.cfg").read_text()
    for port in (8001, 50051):
        assert set(re.findall(rf"server \S+ (\S+):{port}", balancer)) == servers - {"onnxserve"}
    (job,) = YAML(typ="safe").load(ROOT / "deploy/compose/prometheus.yml")["scrape_configs"]
    assert set(job["static_configs"][0]["targets"]) == {f"{name}:8001" for name in servers}


def test_the_workflow_passes_actionlint():
    run(program("actionlint"), WORKFLOW, cwd=ROOT)


def test_the_workflow_makes_what_ci_makes():
    targets = YAML(typ="safe").load(WORKFLOW)["jobs"]["make"]["strategy"]["matrix"]["target"]
    commands = re.findall(r"stage \S+ make (.*)", (ROOT / ".ci/run").read_text())
    assert set(re.findall(r"lint|test\S*", " ".join(commands))) == set(targets)
