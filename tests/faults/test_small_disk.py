"""A cache, and a repository, each on a disk of its own that holds a few models."""

import contextlib
import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import grpc
import numpy as np
import pytest

from support import zoo
from support.clients import CLIENTS
from support.folders import ADMIN, QUICK_POLL, WITH_ADMIN, index, reason, write
from support.programs import program
from support.server import COMMAND, Server, wait_until
from support.stubs import InferenceStub, v2_pb

pytestmark = pytest.mark.slow

WIDTH = 256  # A model has 256 KiB.
DISK_BYTES = 4 * 2**18 - 2**16
ISOLATED = ("unshare", "--user", "--map-root-user", "--mount")


class Disks:
    """They are mounted only in a namespace of their own, which a waiting process keeps."""

    def __init__(self, holder, folder):
        self.inside = folder
        self.cache, self.models = (
            Path(f"/proc/{holder.pid}/root{folder}", name) for name in ("cache", "models")
        )
        self._enter = (program("nsenter"), f"-t{holder.pid}", "-U", "-m", "--preserve-credentials")

    def server(self):
        flags = (QUICK_POLL, WITH_ADMIN, f"--cache-dir={self.inside / 'cache'}")
        return Server(self.inside / "models", *flags, command=(*self._enter, *COMMAND))


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    mounts = (
        f"mkdir {name} && mount -t tmpfs -o size={DISK_BYTES} tmpfs {name}"
        for name in ("cache", "models")
    )
    program("unshare")
    command = [*ISOLATED, "sh", "-c", f"{' && '.join(mounts)} && echo mounted && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": sys.__stderr__}
    with subprocess.Popen(command, cwd=folder, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
        yield Disks(holder, folder)


@pytest.fixture(scope="module")
def server(disks):
    """It starts on a disk that an earlier server has filled with copies."""
    write(disks.models / "m.onnx", model_bytes(1))
    with filled(disks.cache / f"onnxserve-copy-{'0' * 40}"), disks.server() as running:
        yield running


def model_bytes(fill):
    return zoo.matmul(WIDTH, fill).SerializeToString()


def fill_of(server, name):
    x = np.full((1, WIDTH), 1 / WIDTH, np.float32)
    return CLIENTS["v2-rest-binary"](server).infer(name, {"x": x})["y"][0, 0]


def upload(server, name, fill):
    return server.http.put(
        f"/v1/models/{name}/versions/1", content=model_bytes(fill), headers=ADMIN
    )


@contextlib.contextmanager
def filled(folder):
    path = write(folder / ".filler", b"")
    path.write_bytes(bytes(shutil.disk_usage(folder).free))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def test_unused_copies_give_way_to_updates(server, disks):
    for fill in range(2, 7):
        write(disks.models / "m.onnx", model_bytes(fill))
        wait_until(lambda fill=fill: fill_of(server, "m") == fill)
    assert "cannot load" not in server.errors()
    wait_until(lambda: len(list(disks.cache.iterdir())) <= 2)


def test_an_upload_to_a_full_repository_gets_507_and_leaves_nothing(server, disks):
    with filled(disks.models):
        reply = upload(server, "new", 7)
        assert (reply.status_code, reply.json()) == (
            507,
            {"error": "the disk of the repository is full"},
        )
    assert [path.name for path in disks.models.iterdir()] == ["m.onnx"]


@pytest.mark.grpc
def test_a_full_cache_gives_507_and_the_load_follows_once_there_is_room(server, disks):
    in_use = fill_of(server, "m")
    for entry in disks.cache.glob("onnxserve-copy-*"):
        if (entry / "m.onnx").read_bytes() != model_bytes(in_use):
            shutil.rmtree(entry)
    with filled(disks.cache):
        reply = upload(server, "new", 7)
        assert reply.status_code == 507
        assert reply.json() == {"error": "the disk of the cache (--cache-dir) is full"}
        write(disks.models / "waits.onnx", model_bytes(8))
        wait_until(lambda: "is full" in reason(server, "waits"))
        assert (
            server.http.post("/v2/repository/models/waits/load", headers=ADMIN).status_code == 507
        )
        load = InferenceStub(server.channel).RepositoryModelLoad.future(
            v2_pb.RepositoryModelLoadRequest(model_name="waits"), metadata=list(ADMIN.items())
        )
        assert load.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "is full" in load.details()
        assert fill_of(server, "m") == in_use
    wait_until(lambda: index(server)["waits", 1][0] == "READY")
    assert server.http.delete("/v1/models/waits/versions/1", headers=ADMIN).is_success


def test_an_archive_that_unpacks_to_more_than_the_cache_holds_gets_507(server, disks):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.onnx", bytes(2 * DISK_BYTES))
    reply = server.http.put("/v1/models/new/versions/1", content=packed.getvalue(), headers=ADMIN)
    assert (reply.status_code, "--cache-dir" in reply.text) == (507, True)
    assert not list(disks.cache.glob(".*"))


def test_unused_copies_give_way_to_an_upload(server, disks):
    with filled(disks.cache / f"onnxserve-copy-{'1' * 40}"):
        assert upload(server, "new", 9).json()["state"] == "READY"
    assert fill_of(server, "new") == 9
