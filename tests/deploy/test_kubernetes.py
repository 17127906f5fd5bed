"""The chart and the KServe runtime: what an API server makes of them, and what their pods do."""

import contextlib
import json
import re
import socket
import ssl
import subprocess
import time
import types

import grpc
import httpx
import pytest
import trustme
from ruamel.yaml import YAML

from support.folders import model_bytes, put_model, ready, reason, write
from support.mock_cloud import running_cloud, variables_without_a_cloud
from support.programs import program, run
from support.refusals import refused
from support.server import ROOT, free_ports, wait_until
from support.traffic import fill_of

pytestmark = pytest.mark.full

CHART = ROOT / "deploy/helm/onnxserve"
IMAGE = {"image": {"name": "onnxserve:test"}}
LEAST = IMAGE | {"models": {"demo": True}}
USUAL = IMAGE | {
    "models": {
        "hub": ["minilm=hf://Xenova/all-MiniLM-L6-v2"],
        "volume": {"persistentVolumeClaim": {"claimName": "store"}},
        "subPath": "live",
    },
    "secrets": {"apiKeys": "callers", "adminTokens": "admins", "tls": "certificate"},
    "drainDelay": 2,
    "extraArgs": ["--max-request-bytes=1KiB"],
    "extraEnv": [{"name": "ONNXSERVE_CORS_ORIGIN", "value": "https://app.test"}],
}
SIDE = {
    "image": "tools:test",
    "volumeMounts": [{"name": "payloads", "mountPath": "/payloads"}],
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
MOST = USUAL | {
    "image": {"name": "onnxserve:test", "pullSecrets": ["puller"]},
    "secrets": USUAL["secrets"] | {"hubToken": "hub", "bucket": "cloud"},
    "models": USUAL["models"] | {"buckets": ["s3://models/prod", "spam=gs://models/spam"]},
    "autoscaling": {"enabled": True},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "service": {"type": "LoadBalancer", "httpPort": 443, "annotations": {"team": "a"}},
    "scratch": {"emptyDir": {"sizeLimit": "8Gi"}},
    "podAnnotations": {"prometheus.io/scrape": "false"},
    "nodeSelector": {"pool": "inference"},
    "tolerations": [{"key": "inference", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "fullnameOverride": "models",
    "serviceAccountName": "reader",
    "automountServiceAccountToken": True,
    "priorityClassName": "urgent",
    "runtimeClassName": "nvidia",
    "podLabels": {"team": "a", "azure.workload.identity/use": "true"},
    "initContainers": [SIDE | {"name": "fetch"}],
    "extraContainers": [SIDE | {"name": "ship"}],
    "extraVolumes": [{"name": "payloads", "emptyDir": {}}],
    "extraVolumeMounts": SIDE["volumeMounts"],
    "extraEnvFrom": [{"configMapRef": {"name": "more"}}],
    "rootPath": "/ml",
    "forwardedAllowIps": ["10.0.0.0/8", "::1"],
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "hosts": [{"host": "a.test"}, {"host": "b.test", "paths": [{"path": "/ml/v1"}]}],
        "tls": [{"hosts": ["a.test"], "secretName": "public"}],
    },
    "grpcIngress": {
        "enabled": True,
        "annotations": {"nginx.ingress.kubernetes.io/backend-protocol": "GRPCS"},
        "hosts": [{"host": "grpc.test"}],
    },
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "monitoring"},
        "interval": "15s",
        "keySecret": {"name": "callers", "key": "prometheus"},
        "tlsConfig": {"serverName": "a.test"},
        "relabelings": [{"action": "labeldrop", "regex": "pod"}],
    },
}
MONITORED = {"serviceMonitor": {"enabled": True}}
KSERVE_EXAMPLES = ("inference-service", "inference-service-knative")
COLLECTIONS = {
    "Deployment": "/apis/apps/v1/namespaces/serving/deployments",
    "HorizontalPodAutoscaler": "/apis/autoscaling/v2/namespaces/serving/horizontalpodautoscalers",
    "Ingress": "/apis/networking.k8s.io/v1/namespaces/serving/ingresses",
    "Pod": "/api/v1/namespaces/serving/pods",
    "PodDisruptionBudget": "/apis/policy/v1/namespaces/serving/poddisruptionbudgets",
    "Service": "/api/v1/namespaces/serving/services",
}


def render(values):
    """The chart's objects, by kind. That of gRPC is `Ingress-grpc`."""
    command = (program("helm"), "template", "test", CHART, "--namespace=serving", "--values=-")
    objects = YAML(typ="safe").load_all(run(*command, input=json.dumps(values)))
    return {
        each["kind"] + "-grpc" * each["metadata"]["name"].endswith("-grpc"): each
        for each in objects
    }


def pod_of(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def kserve(name):
    return YAML(typ="safe").load(ROOT / f"deploy/kserve/{name}.yaml")


def kserve_pod(example="inference-service"):
    """What KServe makes of the runtime for the example."""
    runtime, example = kserve("serving-runtime"), kserve(example)
    model, spec = example["spec"]["predictor"]["model"], runtime["spec"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["protocolVersion"] in spec["protocolVersions"]
    assert model["modelFormat"]["name"] in [each["name"] for each in spec["supportedModelFormats"]]
    (container,) = spec["containers"]
    name = example["metadata"]["name"]
    container["args"] = [each.replace("{{.Name}}", name) for each in container["args"]]
    assert "ports" not in container, "they would be merged with the example's"
    container["ports"] = model["ports"]
    container["volumeMounts"].append({"name": "model", "mountPath": "/mnt/models"})
    claim, _, folder = model["storageUri"].removeprefix("pvc://").partition("/")
    container["volumeMounts"][-1]["subPath"] = folder
    volume = {"name": "model", "persistentVolumeClaim": {"claimName": claim}}
    return {"containers": [container], "volumes": [*spec["volumes"], volume]}


def issue_certificate(address, folder):
    """Writes tls.crt and tls.key, and returns their authority in PEM."""
    authority = trustme.CA()
    certificate = authority.issue_cert(address)
    write(folder / "tls.crt", certificate.cert_chain_pems[0].bytes())
    write(folder / "tls.key", certificate.private_key_pem.bytes())
    return authority.cert_pem.bytes()


def trusting(authority):
    return ssl.create_default_context(cadata=authority.decode()) if authority else True


@pytest.fixture
def api(start_program, tmp_path):
    """A real API server, with a namespace that admits only pods of the `restricted` standard."""
    port, client_port, peer_port = free_ports(3)
    store, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    etcd_is_running = start_program(
        "etcd",
        f"--data-dir={tmp_path / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        env={},
    )
    authority, key = issue_certificate("127.0.0.1", tmp_path), tmp_path / "tls.key"
    tokens = write(tmp_path / "tokens.csv", "test-token,test,1,system:masters")
    is_running = start_program(
        "kube-apiserver",
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--tls-cert-file={tmp_path / 'tls.crt'}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={tokens}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        # No controller runs to make the default account.
        "--disable-admission-plugins=ServiceAccount",
        env={},
    )
    with httpx.Client(
        base_url=f"https://127.0.0.1:{port}",
        headers={"authorization": "Bearer test-token"},
        verify=trusting(authority),
        timeout=60,
        trust_env=False,
    ) as client:

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return etcd_is_running() and is_running() and client.get("/readyz").is_success

        wait_until(is_ready, timeout_s=120, pause_s=0.2)
        metadata = {
            "name": "serving",
            "labels": {"pod-security.kubernetes.io/enforce": "restricted"},
        }
        client.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        yield client


@pytest.fixture
def start_pod(own_address, start_server, tmp_path):
    """Runs a pod's container as a process, at an address of its own, with no argument added.

    Each claim and Secret is the folder of that name under `tmp_path`, and paths into a mount are
    pointed there.
    """
    address, clients = own_address(), contextlib.ExitStack()

    def start(pod, authority=None):
        (container,) = pod["containers"]
        arguments, volumes = container["args"], {each["name"]: each for each in pod["volumes"]}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if "emptyDir" not in volume:
                claim = volume.get("persistentVolumeClaim", {}).get("claimName")
                folder = tmp_path / (claim or volume["secret"]["secretName"])
                old, new = f"={mount['mountPath']}", f"={folder / mount.get('subPath', '')}"
                arguments = [each.replace(old, new) for each in arguments]
        env = {each["name"]: each["value"] for each in container.get("env", [])}
        server = start_server(*arguments, env=env | {"ONNXSERVE_ADDRESS": address}, ports=())
        client = httpx.Client(verify=trusting(authority), timeout=60, trust_env=False)
        clients.enter_context(client)
        ports = {each["name"]: each["containerPort"] for each in container.get("ports", [])}

        def probe(kind):
            get = container[f"{kind}Probe"]["httpGet"]
            scheme, port = get.get("scheme", "HTTP").lower(), ports.get(get["port"], get["port"])
            return client.get(f"{scheme}://{address}:{port}{get['path']}").is_success

        return server, probe

    def is_free():
        with contextlib.suppress(OSError):
            return [socket.create_server((address, port)).close() for port in (8001, 50051)]

    start.address, start.is_free = address, is_free
    with clients:
        yield start


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_helm_lint(values, tmp_path):
    path = write(tmp_path / "values.json", json.dumps(values))
    run(program("helm"), "lint", "--strict", CHART, f"--values={path}")


@pytest.mark.parametrize(
    ("values", "fragment"),
    [
        ({"models": {"demo": True}}, "set image.name"),
        (IMAGE, "nothing to serve"),
        (LEAST | {"secrets": {"apiKey": "callers"}}, "apiKey"),
        (LEAST | {"secret": {"apiKeys": "callers"}}, "secret"),
        (LEAST | {"drainDelay": "10s"}, "drainDelay"),
        (IMAGE | {"models": {"buckets": ["models/prod"]}}, "s3"),
        (LEAST | {"podLabels": {"app.kubernetes.io/name": "x"}}, "podLabels cannot set"),
        (LEAST | {"podLabels": {"canary": True}}, "podLabels"),
        (LEAST | {"ingress": {"enabled": True}}, "set ingress.hosts"),
        (LEAST | {"ingress": {"host": "a.test"}}, "host"),
        (LEAST | MONITORED | {"secrets": {"apiKeys": "callers"}}, "serviceMonitor.keySecret"),
        (LEAST | MONITORED | {"secrets": {"tls": "certificate"}}, "serviceMonitor.tlsConfig"),
        (IMAGE | {"models": {"hub": ["Xenova/all-MiniLM-L6-v2"]}}, "hf://"),
    ],
)
def test_bad_values_are_refused(values, fragment):
    command = [program("helm"), "template", CHART, "--values=-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert result.returncode != 0 and fragment in result.stderr


def test_the_objects_find_each_other():
    objects = render(MOST)
    deployment, (container, _) = objects["Deployment"], pod_of(objects)["containers"]
    labels = deployment["spec"]["selector"]["matchLabels"]
    assert deployment["spec"]["template"]["metadata"]["labels"] == labels | MOST["podLabels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    targets = [each["targetPort"] for each in objects["Service"]["spec"]["ports"]]
    assert targets == [each["name"] for each in container["ports"]]
    scaled = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scaled["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"], "an upgrade would undo the autoscaler's work"
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert token in container["env"]
    assert {each["metadata"]["name"] for each in objects.values()} == {"models", "models-grpc"}

    def routes(ingress):
        return [
            (rule["host"], path["path"], path["backend"]["service"])
            for rule in objects[ingress]["spec"]["rules"]
            for path in rule["http"]["paths"]
        ]

    http, rpc = ({"name": "models", "port": {"name": name}} for name in targets)
    assert routes("Ingress") == [("a.test", "/ml", http), ("b.test", "/ml/v1", http)]
    assert routes("Ingress-grpc") == [("grpc.test", "/", rpc)]

    monitor, service_labels = objects["ServiceMonitor"], objects["Service"]["metadata"]["labels"]
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service_labels.items()
    alerts = (ROOT / "deploy/compose/alerts.yml").read_text()
    assert f'job="{service_labels[monitor["spec"]["jobLabel"]]}"' in alerts
    given = MOST["serviceMonitor"]
    assert monitor["spec"]["endpoints"] == [
        {"port": "http", "path": "/metrics", "scheme": "https"}
        | {"authorization": {"credentials": given["keySecret"]}}
        | {key: given[key] for key in ("interval", "tlsConfig", "relabelings")}
    ]


def test_a_teams_own_values_reach_the_pod():
    pod = pod_of(render(MOST))
    names = ("serviceAccountName", "priorityClassName", "runtimeClassName", "initContainers")
    for key in (*names, "automountServiceAccountToken", "nodeSelector", "tolerations", "affinity"):
        assert pod[key] == MOST[key]
    container, *others = pod["containers"]
    assert (others, pod["volumes"][-1:]) == (MOST["extraContainers"], MOST["extraVolumes"])
    assert container["volumeMounts"][-1:] == MOST["extraVolumeMounts"]
    assert container["envFrom"] == [{"secretRef": {"name": "cloud"}}, *MOST["extraEnvFrom"]]
    assert container["args"][1:3] == MOST["models"]["buckets"]
    assert {"--root-path=/ml", "--forwarded-allow-ips=10.0.0.0/8,::1"} < set(container["args"])
    assert not pod_of(render(LEAST)).keys() & names


def test_the_values_in_the_manual_render():
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)
    assert examples
    for example in examples:
        values = YAML(typ="safe").load(example)
        assert pod_of(render(LEAST | values)) != pod_of(render(LEAST))


def test_a_real_api_server_accepts_every_object_and_pod(api):
    def dry_run(item):
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        return api.post(COLLECTIONS[item["kind"]], params=options, json=item)

    def as_pod(spec):
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test"}, "spec": spec}

    for group, kind, fields in [
        ("scheduling", "PriorityClass", {"metadata": {"name": "urgent"}, "value": 1}),
        ("node", "RuntimeClass", {"metadata": {"name": "nvidia"}, "handler": "nvidia"}),
    ]:
        api.post(f"/apis/{group}.k8s.io/v1/{kind.lower()}es", json=fields).raise_for_status()
    wait_until(lambda: dry_run(as_pod(pod_of(render(MOST)))).is_success, pause_s=0.2)

    items = [as_pod(kserve_pod(example)) for example in KSERVE_EXAMPLES]
    for objects in (render(LEAST), render(MOST)):
        objects.pop("ServiceMonitor", None)  # Its definition comes with the Prometheus Operator.
        items += [*objects.values(), as_pod(pod_of(objects))]
    assert {item["kind"] for item in items} == set(COLLECTIONS)
    for item in items:
        reply = dry_run(item)
        assert reply.status_code == 201, reply.text
        assert "warning" not in reply.headers

    # It does look: at fields, and at what a pod may do.
    misspelt = render(LEAST | {"affinity": {"limit": {"cpu": "1"}}})
    assert "unknown field" in dry_run(misspelt["Deployment"]).text
    as_root = render(LEAST | {"podSecurityContext": {"runAsUser": 0}})
    assert "violates PodSecurity" in dry_run(as_pod(pod_of(as_root))).text


def test_the_least_pod_serves_the_demo(start_pod):
    server, probe = start_pod(pod_of(render(LEAST)))
    assert probe("startup") and probe("readiness") and probe("liveness")
    assert ready(server) == {("iris", 1)}
    server.process.kill()


def test_a_pod_with_a_volume_a_download_and_secrets(start_pod, tmp_path):
    put_model(tmp_path / "store/live/m.onnx", 7)
    write(tmp_path / "callers/keys", "old-key\nnew-key\n")
    write(tmp_path / "admins/tokens", "admin-secret\n")
    authority = issue_certificate(start_pod.address, tmp_path / "certificate")
    pod = pod_of(render(USUAL))
    server, probe = start_pod(pod, authority)
    assert probe("startup") and probe("readiness") and probe("liveness")

    rest, rpc = (f"{start_pod.address}:{p['containerPort']}" for p in pod["containers"][0]["ports"])
    with (
        httpx.Client(
            base_url=f"https://{rest}", verify=trusting(authority), timeout=60, trust_env=False
        ) as http,
        grpc.secure_channel(
            rpc, grpc.ssl_channel_credentials(authority), [("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        caller = types.SimpleNamespace(http=http, channel=channel)
        for client in ("v2-rest-binary", "v2-grpc-raw"):
            with refused(401):
                fill_of(caller, client=client)
        assert ready(caller) == {("m", 1), ("minilm", 1)}
        http.headers["authorization"] = "Bearer new-key"
        assert fill_of(caller) == 7
        reply = http.post(
            "/v2/models/m/infer", content=b" " * 2000, headers={"origin": "https://app.test"}
        )
        assert reply.status_code == 413
        assert reply.headers["access-control-allow-origin"] == "https://app.test"

    stopped = time.monotonic()
    server.process.terminate()
    assert server.process.wait(timeout=pod["terminationGracePeriodSeconds"]) == 0
    assert time.monotonic() - stopped >= USUAL["drainDelay"]


def test_a_pod_that_is_told_to_stop_serves_on_but_is_not_ready(start_pod, tmp_path):
    put_model(tmp_path / "store/live/m.onnx", 7)
    values = {"models": USUAL["models"] | {"hub": []}, "drainDelay": 300}
    server, probe = start_pod(pod_of(render(IMAGE | values)))
    assert probe("readiness")
    server.process.terminate()
    wait_until(lambda: not probe("readiness"))
    assert probe("liveness") and fill_of(server) == 7
    server.process.kill()


def test_a_pod_waits_for_its_models_without_a_restart_and_a_bad_one_stops_a_rollout(
    start_pod, tmp_path
):
    values = {"models": USUAL["models"] | {"hub": []}, "extraArgs": ["--poll-interval=0.05"]}
    pod, models = pod_of(render(IMAGE | values | {"rootPath": "/ml"})), tmp_path / "store/live"
    models.mkdir(parents=True)
    server, probe = start_pod(pod)
    assert probe("startup") and probe("liveness") and not probe("readiness")
    put_model(models / "m/1/model.onnx", 1)
    wait_until(lambda: probe("readiness"))

    write(models / "m/2/model.onnx", "corrupt")
    wait_until(lambda: reason(server, "m", 2))
    assert probe("readiness") and fill_of(server) == 1, "the old pods must serve on"
    server.process.kill()
    server.process.wait()
    wait_until(start_pod.is_free)

    server, probe = start_pod(pod)
    assert probe("startup") and probe("liveness") and not probe("readiness")
    put_model(models / "m/2/model.onnx", 2)
    wait_until(lambda: probe("readiness"))
    assert fill_of(server) == 2
    server.process.kill()


def test_a_pod_follows_a_bucket_and_waits_for_a_bad_model_in_it(start_pod, tmp_path, monkeypatch):
    values = {"models": {"buckets": ["s3://models/prod"]}, "extraArgs": ["--poll-interval=0.05"]}
    with running_cloud() as cloud:
        variables_without_a_cloud(monkeypatch, tmp_path, cloud.url)  # As from secrets.bucket.
        cloud.put("prod/m/1/model.onnx", model_bytes(1), age_s=60)
        cloud.put("prod/bad/1/model.onnx", "corrupt", age_s=60)
        server, probe = start_pod(pod_of(render(IMAGE | values)))
        assert probe("startup") and probe("liveness") and not probe("readiness")
        cloud.delete("prod/bad")
        wait_until(lambda: probe("readiness"))
        assert fill_of(server) == 1
        server.process.kill()


def test_the_grace_period_outlasts_the_drain():
    pod = pod_of(render(LEAST | {"drainDelay": 100, "drainTimeout": 200}))
    assert pod["terminationGracePeriodSeconds"] > 300


@pytest.mark.parametrize("file", ["export.onnx", "3/model.onnx"])
def test_the_kserve_runtime_serves_a_model_under_the_name_of_its_service(start_pod, tmp_path, file):
    put_model(tmp_path / "models/iris" / file, 5)
    server, probe = start_pod(kserve_pod())
    assert probe("readiness")
    assert fill_of(server, "iris") == fill_of(server, "iris", "v2-grpc-raw") == 5
    http, rpc = server.http_endpoint[1], int(server.grpc_address.rpartition(":")[2])
    declared = [
        {port["name"]: port["containerPort"] for port in kserve_pod(each)["containers"][0]["ports"]}
        for each in KSERVE_EXAMPLES
    ]
    assert declared == [{"http": http, "grpc": rpc}, {"h2c": rpc}]
    annotations = kserve("serving-runtime")["spec"]["annotations"]
    assert server.http_endpoint[1] == int(annotations["prometheus.kserve.io/port"])
    assert server.http.get(annotations["prometheus.kserve.io/path"]).is_success
    server.process.kill()
