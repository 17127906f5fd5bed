"""The built image, on the host's loopback, with a read-only root and an arbitrary user."""

import contextlib
import json
import signal
import subprocess
import uuid

import httpx
import numpy as np
import psutil
import pytest

from support import exports, v2, zoo
from support.programs import program, run
from support.server import Server, free_ports, wait_until

pytestmark = pytest.mark.image

IMAGE = "onnxserve"
USER = "4321:0"
FREE_PORTS = {"ONNXSERVE_HTTP_PORT": "0", "ONNXSERVE_GRPC_PORT": "0"}
ROWS = {"instances": [[1, 2]]}
PREDICTIONS = {"predictions": [[3, 3]]}


class Docker:
    def config(self):
        return json.loads(run("docker", "inspect", IMAGE))[0]["Config"]

    def own_bytes(self):
        sizes = run(
            "docker", "history", "--human=false", "--format={{.Size}} {{.CreatedBy}}", IMAGE
        )
        return sum(int(line.split()[0]) for line in sizes.splitlines() if "COPY" in line)

    @contextlib.contextmanager
    def container(self, options):
        name = f"onnxserve-test-{uuid.uuid4().hex}"
        start = ["docker", "run", "--rm", f"--name={name}", "--network=host", "--read-only"]
        try:
            yield [*start, *options, IMAGE], ["docker", "exec", name]
        finally:
            subprocess.run(["docker", "rm", "--force", name], capture_output=True)

    def stop(self, server):
        server.process.terminate()


class Buildah:
    def _inspect(self):
        return json.loads(run(program("buildah"), "inspect", "--type=image", IMAGE))

    def config(self):
        return self._inspect()["Docker"]["config"]

    def own_bytes(self):
        _base, *own = json.loads(self._inspect()["Manifest"])["layers"]
        return sum(layer["size"] for layer in own)  # Local layers are not compressed.

    @contextlib.contextmanager
    def container(self, options):
        """`buildah run` has no entry point and no read-only root, but the user owns nothing."""
        name = run("buildah", "from", "--pull-never", IMAGE).strip()
        inside = ["buildah", "run", "--isolation=chroot", *options, name, "--"]
        try:
            yield [*inside, *self.config()["Entrypoint"]], inside
        finally:
            run("buildah", "rm", name)

    def stop(self, server):
        for process in psutil.Process(server.process.pid).children(recursive=True):
            if process.name() == "onnxserve":
                process.send_signal(signal.SIGTERM)


@pytest.fixture(scope="module")
def engine():
    has_docker = subprocess.run("docker info", shell=True, capture_output=True).returncode == 0
    return Docker() if has_docker else Buildah()


@pytest.fixture
def models(tmp_path):
    return zoo.save(zoo.matmul(2, fill=1), tmp_path / "models/sums.onnx").parent


@pytest.fixture
def launch(engine, tmp_path):
    """Like `docker run`, but it does not wait. `server.inside` runs a command in the container."""
    with contextlib.ExitStack() as running:

        def start(*arguments, mounts=(), **variables):
            scratch = tmp_path / uuid.uuid4().hex
            scratch.mkdir()
            scratch.chmod(0o1777)
            variables = {"ONNXSERVE_ADDRESS": "127.0.0.1"} | variables
            options = [f"--user={USER}", f"--volume={scratch}:/tmp"]
            options += [f"--volume={source}:{target}:ro" for source, target in mounts]
            options += [f"--env={name}={value}" for name, value in variables.items()]
            command, inside = running.enter_context(engine.container(options))
            server = Server(*arguments, command=command, ports=())
            server.inside = lambda *words: subprocess.run([*inside, *words], capture_output=True)
            running.callback(server.close)
            running.callback(lambda: server.process.poll() is None and engine.stop(server))
            return server

        yield start


def test_its_config_and_size(engine):
    config = engine.config()
    assert (config["User"], config["Entrypoint"]) == ("10001:10001", ["onnxserve"])
    assert "ONNXSERVE_ADDRESS=0.0.0.0" in config["Env"]
    assert 100e6 < engine.own_bytes() < 350e6


def test_a_mounted_folder_the_health_check_and_sigterm(engine, launch, models):
    zoo.save(exports.tfidf(), models / "spam.onnx")
    flags = ("--drain-delay=12", "--grpc-engine=nghttp2")
    server = launch(*flags, mounts=[(models, "/models")], **FREE_PORTS).start()
    assert server.http.post("/v1/models/sums:predict", json=ROWS).json() == PREDICTIONS
    reply = server.http.post("/v1/models/spam:predict", json={"instances": ["FREE MONEY"]})
    assert reply.json()["predictions"][0]["output_label"] == "spam"
    assert v2.V2Grpc(server, raw=True).infer("sums", {"x": np.float32([[1, 2]])})["y"][0, 0] == 3
    assert "<script" in server.http.get("/ui").text
    assert b"en_US.utf8" in server.inside("locale", "-a").stdout
    assert server.inside("python", "-c", "import tokenizers, opentelemetry.sdk").returncode == 0
    assert server.inside("touch", "/opt/onnxserve/x").returncode != 0

    _, *health_check = engine.config()["Healthcheck"]["Test"]
    assert server.inside(*health_check).returncode == 0
    engine.stop(server)
    wait_until(lambda: server.http.get("/ping").status_code == 503)
    assert b"not ready" in server.inside(*health_check).stderr
    assert server.process.wait(timeout=30) == 0


def test_the_demo(launch):
    assert launch("--demo", **FREE_PORTS).start().http.get("/v1/models").json()["models"] == [
        "iris"
    ]


@pytest.mark.parametrize(
    ("variables", "advice"),
    [({}, "-v ./models:/models"), ({"AIP_STORAGE_URI": "ftp://host/model"}, "AIP_STORAGE_URI")],
)
def test_with_no_models_it_says_what_to_do(launch, variables, advice):
    server = launch(**FREE_PORTS, **variables)
    assert server.process.wait(timeout=60) == 1
    server.wait_for_log(advice)


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [(["--model_path", "/data/sums.onnx"], {}), ([], {"MODEL_ABSOLUTE_PATH": "/data/sums.onnx"})],
)
def test_as_onnx_runtime_server(launch, models, arguments, variables):
    server = launch(*arguments, mounts=[(models, "/data")], **FREE_PORTS, **variables).start()
    assert server.http.post("/v1/models/any/versions/3:predict", json=ROWS).json() == PREDICTIONS


def test_sagemaker(launch, models):
    zoo.write(models, "scalar")
    (port,) = free_ports(1)
    variables = {"SAGEMAKER_BIND_TO_PORT": port, "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "sums"}
    launch("serve", mounts=[(models, "/opt/ml/model")], **variables).start()
    assert httpx.get(f"http://127.0.0.1:{port}/ping").status_code == 200
    assert httpx.post(f"http://127.0.0.1:{port}/invocations", json=ROWS).json() == PREDICTIONS


def test_vertex_ai(launch, models):
    (port,), route = free_ports(1), "/v1/models/123/versions/456"
    variables = {"AIP_HTTP_PORT": port, "AIP_HEALTH_ROUTE": route, "AIP_STORAGE_URI": ""}
    variables |= {"AIP_PREDICT_ROUTE": f"{route}:predict", "ONNXSERVE_GRPC_PORT": 0}
    launch(mounts=[(models, "/models")], **variables).start()
    url = f"http://127.0.0.1:{port}{route}"
    assert httpx.get(url).status_code == 200
    assert httpx.post(f"{url}:predict", json=ROWS | {"parameters": {}}).json() == PREDICTIONS


@pytest.mark.parametrize("is_named", [True, False])
def test_azure_ml(launch, models, is_named):
    folder = "/var/azureml-app/azureml-models/sums/1"
    variables = {"AZUREML_MODEL_DIR": folder} if is_named else {}
    server = launch(mounts=[(models, folder)], **FREE_PORTS, **variables).start()
    assert server.http.get("/").text == "Healthy"
    assert server.http.post("/score", json=ROWS).json() == PREDICTIONS
