"""Against SeaweedFS's S3 server on loopback, which checks signatures, and pages as S3 does."""

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store
from ruamel.yaml import YAML

from support import zoo
from support.clients import CLIENTS
from support.folders import QUICK_POLL, model_bytes, ready
from support.metrics import metric
from support.mock_cloud import KEY_ID, SECRET, variables_without_a_cloud
from support.programs import program, run
from support.server import ROOT, free_ports, run_cli, wait_until
from support.traffic import flawless_traffic

pytestmark = pytest.mark.full

READER_ID = "DUMMYREADER"
IDENTITIES = [
    {
        "name": key_id,
        "credentials": [{"accessKey": key_id, "secretKey": SECRET}],
        "actions": allowed,
    }
    for key_id, allowed in (
        (KEY_ID, ["Admin", "Read", "List", "Write"]),
        (READER_ID, ["Read", "List"]),
    )
]


class Seaweed:
    def __init__(self, folder):
        parts = ("master", "volume", "filer", "s3")
        names = [f"{part}.port{end}" for part in parts for end in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self._folder, self.url = folder, f"http://127.0.0.1:{self._ports['s3.port']}"
        (folder / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))

    def start(self):
        folder = self._folder
        command = [
            *(program("weed"), "-logtostderr", "server", "-s3", f"-dir={folder}"),
            *(
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-master.peers=none",
            ),
            *("-s3.iam=false", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=folder, env={"HOME": str(folder)}
            )

    def has_bucket(self):
        """SeaweedFS makes one for the first object that an administrator puts there."""
        assert self.process.poll() is None, (self._folder / "log").read_text()[-4000:]
        with contextlib.suppress(BaseError, FileNotFoundError):
            return self.store.put("first", b"object")

    def kill(self):
        self.process.kill()
        self.process.wait()
        for name, port in self._ports.items():  # No flag moves these.
            part = name.partition(".")[0]
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def s3(shared_cloud, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        server = Seaweed(folder := tmp_path_factory.mktemp("s3"))
        variables_without_a_cloud(patch, folder, server.url)
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        server.store = S3Store("models", access_key_id=KEY_ID, **options)
        patch.setenv("AWS_ACCESS_KEY_ID", READER_ID)
        server.start()
        try:
            wait_until(server.has_bucket, timeout_s=90, pause_s=0.2)
            yield server
        finally:
            server.kill()


def test_a_wrong_secret_is_named_and_not_shown(s3):
    result = run_cli("check", "s3://models/prod", env={"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    assert result.returncode == 1 and "403 SignatureDoesNotMatch" in result.stderr
    assert "wrong-secret" not in result.stderr and READER_ID not in result.stderr


def test_the_compose_example_follows_a_bucket_into_an_outage(s3, start_server):
    """It comes last, since the S3 server takes half a minute to start again."""
    # More objects than a page holds, before the models in the listing's order.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: s3.store.put(f"prod/a-data/{number}.txt", b""), range(1010)))
    s3.store.put("prod/m/1/model.onnx", model_bytes(1))
    large = zoo.matmul(1700, 3).SerializeToString()
    assert "-3" in s3.store.put("prod/large.onnx", large, chunk_size=5 * 2**20)["e_tag"]

    files = ("-f", "docker-compose.yml", "-f", "docker-compose.bucket.yml")
    env = os.environ | {"MODELS": "s3://models/prod"}
    text = run(program("docker-compose"), *files, "config", cwd=ROOT, env=env)
    service = YAML(typ="safe").load(text)["services"]["onnxserve"]
    given = {name: value for name, value in service["environment"].items() if value}
    assert (given["AWS_ACCESS_KEY_ID"], given["AWS_ENDPOINT_URL"]) == (READER_ID, s3.url)
    server = start_server(*service["command"], QUICK_POLL, "--bucket-quiet-time=0.5", env=given)
    assert ready(server) == {("m", 1), ("large", 1)}
    x = np.eye(1, 1700, dtype=np.float32)
    assert (CLIENTS["v2-rest-binary"](server).infer("large", {"x": x})["y"] == 3).all()

    with flawless_traffic(server, 1, 2) as traffic:
        s3.store.put("prod/m/2/model.onnx", model_bytes(2))
        traffic.wait_for(2)
        s3.store.delete("prod/m/2/model.onnx")
        traffic.wait_for(1)
        for each in psutil.Process(s3.process.pid).net_connections():
            assert {end.ip for end in (each.laddr, each.raddr) if end} <= {"127.0.0.1"}
        s3.process.terminate()  # While it stops, it answers every listing with no objects.
        wait_until(lambda: metric(server.http, "onnxserve_sources_unusable"), pause_s=0.2)
        s3.kill()
        wait_until(lambda: "the connection was refused" in server.errors(), pause_s=0.2)
        traffic.wait_for(1)
    assert ready(server) == {("m", 1), ("large", 1)}
    assert SECRET not in server.errors() and server.errors().count("downloading s3://") == 1
