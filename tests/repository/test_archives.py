"""Uploads of a version's folder as a tar or zip file."""

import bz2
import errno
import gzip
import io
import lzma
import os
import stat
import tarfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnxserve.core.errors import Unavailable
from onnxserve.repository import uploaded_folders
from support import sequences, zoo
from support.clients import CLIENTS
from support.folders import ADMIN, NO_POLL, WITH_ADMIN, model_bytes, put_model, write
from support.pipelines import put_code
from support.programs import program, run
from support.refusals import checked, refused
from support.server import Server
from support.text_models import mean_of, put_text_model
from support.traffic import WIDTH, fill_of, flawless_traffic

LIMIT_BYTES = 2 * 2**20
MODEL = {"model.onnx": model_bytes(1)}


def tarred(files, mode="w", **options):
    """A value is a file's content, or the fields of an entry without any."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode, **options) as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            entry = tarfile.TarInfo(name)
            is_file = isinstance(content, bytes)
            for field, value in (
                {"size": len(content), "mode": 0o4777} if is_file else content
            ).items():
                setattr(entry, field, value)
            tar.addfile(entry, io.BytesIO(content) if is_file else None)
    return packed.getvalue()


def gzipped(files):
    return tarred(files, "w:gz", compresslevel=1)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            archive.writestr(name, content)
    return packed.getvalue()


def with_weights(fill, location="model.onnx.data"):
    model = zoo.matmul(WIDTH, fill)
    weights = model.graph.initializer[0].raw_data
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), "model.onnx.data": weights}


def with_engine():
    model = zoo.matmul(WIDTH)
    model.graph.node.append(helper.make_node("EPContext", [], ["z"], domain="com.microsoft"))
    return model.SerializeToString()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def upload(server, name, version, content):
    path = f"/v1/models/{name}/versions/{version}"
    return checked(server.http.put(path, content=content, headers=ADMIN)).json()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("archives") / "models"


@pytest.fixture(scope="module")
def server(models):
    put_model(models / "m/1/model.onnx", 1)
    put_model(models / "lone.onnx", 1)
    put_code(models / "code", "def predict(inputs, models): ...")
    flags = (WITH_ADMIN, NO_POLL, "--allow-python", f"--max-upload-bytes={LIMIT_BYTES}")
    with Server(models, *flags) as running:
        yield running


def test_each_format_takes_over_under_load_and_is_safe_to_repeat(server, models):
    with flawless_traffic(server, 1, 2, 3, 4) as traffic:
        for version, pack in enumerate((tarred, gzipped, zipped), 2):
            assert upload(server, "m", version, pack(with_weights(version)))["state"] == "READY"
            traffic.wait_for(version)
            assert contents(models / f"m/{version}") == with_weights(version)
        assert upload(server, "m", 4, tarred(with_weights(4)))["state"] == "READY"
        for other in (with_weights(5), with_weights(4) | {"notes.txt": b""}):
            with refused(409, "other content"):
                upload(server, "m", 4, zipped(other))
    assert not stat.S_IMODE((models / "m/2/model.onnx").stat().st_mode) & 0o7111
    assert not list(server.cache.glob(".*"))


@pytest.mark.parametrize(
    ("name", "pack", "top"),
    [("dotted", tarred, "./"), ("nested", gzipped, "out/2/"), ("windows", zipped, "out\\")],
)
def test_a_folder_around_it_and_hidden_files_are_left_out(server, models, name, pack, top):
    files = {"net.onnx": model_bytes(6), "README.md": b"ours"}
    hidden = {f"{top}._net.onnx": b"x", "__MACOSX/out/x": b"x", f"{top}.git/hook.py": b"x"}
    (models / name / "1").mkdir(parents=True)
    upload(server, name, 1, pack({top + each: files[each] for each in files} | hidden))
    assert (fill_of(server, name), contents(models / name / "1")) == (6, files)


def test_it_is_tried_and_served_with_its_config_and_its_tokenizer(server, models, tmp_path):
    files = contents(put_text_model(tmp_path))
    files["config.yaml"] = b"{file: onnx/model.onnx, task: embeddings, placement: process}"
    with refused(400, "cannot be loaded"):
        upload(server, "words", 1, gzipped(files | {"tokenizer.json": b"{}"}))
    upload(server, "words", 1, gzipped(files))
    vector = server.http.post("/models/words", json={"inputs": "a b"}).json()
    np.testing.assert_allclose(vector, mean_of("a b"), atol=1e-6)
    assert contents(models / "words/1") == files

    put_text_model(models / "shared")  # Its tokenizer is for all its versions.
    (models / "shared/onnx/model.onnx").unlink()
    own = {"model.onnx": files["onnx/model.onnx"], "config.yaml": b"task: embeddings"}
    upload(server, "shared", 1, zipped(own))
    assert server.http.post("/models/shared", json={"inputs": "a b"}).json() == vector


@pytest.mark.parametrize(("version", "top"), [(1, "onnx/"), (2, "out/onnx/"), (3, "")])
def test_a_subfolder_that_the_models_config_names(server, models, version, top):
    write(models / "hub/config.yaml", "file: onnx/model.onnx")
    files = with_weights(version)
    for _ in range(2):
        upload(server, "hub", version, tarred({top + name: files[name] for name in files}))
    assert fill_of(server, "hub") == version
    assert contents(models / f"hub/{version}") == {f"onnx/{name}": files[name] for name in files}


def test_a_config_that_cannot_be_read_just_now_does_not_pass(tmp_path, monkeypatch):
    def out_of_files(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    archive = write(tmp_path / "upload", config("session: {custom_op_libraries: [ops.bin]}"))
    monkeypatch.setattr(Path, "read_bytes", out_of_files)
    with pytest.raises(Unavailable, match="cannot be checked now"):
        uploaded_folders.unpacked(archive, 1, LIMIT_BYTES)


def test_a_model_with_state(server):
    graph = "g (float[1] x, float[1] s) => (float[1] y, float[1] n) { n = Add(s, x) y = Neg(n) }"
    model = zoo.from_text(graph).SerializeToString()
    upload(server, "total", 1, zipped({"model.onnx": model, "config.yaml": b"state: {s: n}"}))
    assert sequences.step(server, "total", {"x": [2]}, 1, start=True) == [-2]
    assert sequences.step(server, "total", {"x": [2]}, 1, end=True) == [-4]


def config(text, name="config.yaml"):
    return zipped(MODEL | {name: text.encode()})


def entry(kind, target="model.onnx"):
    return tarred(MODEL | {"other": {"type": kind, "linkname": target}})


def zip_link():
    link = zipfile.ZipInfo("other")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped([*MODEL.items(), (link, b"../../lone.onnx")])


def with_central_field(archive, offset, value):
    at = archive.rindex(b"PK\x01\x02") + offset
    return archive[:at] + value + archive[at + len(value) :]


TWO = tarred(MODEL | {"labels.txt": b"a"})
SECOND_HEADER = TWO.index(b"labels.txt")
REFUSED = {
    "leads out": [
        *(pack(MODEL | {"../../out": b"x"}) for pack in (tarred, zipped)),
        *(pack(MODEL | {"a/../../.out": b"x"}) for pack in (gzipped, zipped)),
        *(zipped(MODEL | {name: b"x"}) for name in ("..\\out", "C:/out", "/no-such-folder/out")),
        tarred(MODEL | {"/no-such-folder/out": b"x"}),
    ],
    "is a link": [entry(tarfile.SYMTYPE, ".."), entry(tarfile.LNKTYPE), zip_link()],
    "a device or a pipe": [entry(tarfile.FIFOTYPE), entry(tarfile.CHRTYPE)],
    "control character": [tarred(MODEL | {name: b""}) for name in ("a\nb", "a\udcff", "a\\b", ".")],
    "too long or too deep": [zipped(MODEL | {name: b""}) for name in ("a" * 300, "a/" * 20 + "a")],
    "two entries": [
        zipped([*MODEL.items(), ("./model.onnx", b"")]),
        tarred(MODEL | {"model.onnx/a": b""}),
        tarred(MODEL | {"a/b": b"", "a": b""}),
    ],
    "is code": [
        *(zipped(MODEL | {name: b""}) for name in ("model.py", "a/B.PYC", "ops.so.1", "a.engine")),
        zipped(MODEL | {"weights.bin": b"\x7fELF"}),
    ],
    "sets session.custom_op_libraries": [
        config("session: {custom_op_libraries: [ops.bin]}"),
        config("session: {customOpLibraries: ops.bin}", "model.yml"),
        config("session: {custom_op_libraries: [ops.bin]}", "later/other.yaml"),
    ],
    "sets session.config_entries": [config("session: {config_entries: {a: b}}")],
    "sets a provider's options": [config("session: {execution_providers: {name: cpu, a: b}}")],
    "sets outputs": [config("outputs: {y: 'float32[1]'}")],
    "sets ensemble": [config("ensemble: [{model: code, inputs: {x: x}, outputs: {y: y}}]")],
    "inside the model's folder": [config("labels: ../../x"), config("file: ../../lone.onnx")],
    "config.yaml": [config("batchin: off"), config("versions: all")],
    "belongs to the whole model": [config("", "config.pbtxt"), config("", "release.yaml")],
    "compiled engine": [
        zipped({"model.onnx": with_engine()}),
        zipped(MODEL | {"other.onnx": with_engine()}),
        zipped({"net": with_engine(), "config.yaml": b"file: net"}),
    ],
    "outside the model's folder": [zipped(with_weights(1, "../1/model.onnx"))],
    "'model.onnx.data' is missing": [zipped({"model.onnx": with_weights(1)["model.onnx"]})],
    "cannot be loaded": [zipped(with_weights(1) | {"model.onnx.data": b"short"})],
    "not an ONNX model": [zipped({"model.onnx": b"<html>"})],
    "a PyTorch model": [zipped({"net/data.pkl": b"", "net/data/0": b""}, zipfile.ZIP_STORED)],
    "the archive must hold": [
        zipped({}),
        zipped({"a.onnx": model_bytes(1), "b.onnx": model_bytes(1)}),
        zipped({"1/model.onnx": model_bytes(1), "2/model.onnx": model_bytes(1)}),
    ],
    "folder starts with a dot": [tarred({"home/.cache/net/model.onnx": model_bytes(1)})],
    "sets file to Python code": [
        config("file: model.py"),
        zipped({"net.py/model.onnx": model_bytes(1), "config.yaml": b"file: net.py"}),
    ],
    "packed with xz; send a zip file": [lzma.compress(TWO, preset=0)],
    "packed with bzip2": [bz2.compress(TWO)],
    "holds no tar archive": [gzip.compress(model_bytes(1))],
    "damaged or cut short": [
        *(TWO[:end] for end in (1000, SECOND_HEADER, SECOND_HEADER + 100)),
        TWO.replace(b"labels.txt", b"LABELS.txt"),
        TWO + TWO,
        gzipped(MODEL)[:-4],
        gzipped(MODEL)[:-8] + bytes(8),
        zipped(MODEL)[:-30],
        with_central_field(zipped(MODEL | {"a": bytes(10**7)}), 24, (10).to_bytes(4, "little")),
        with_central_field(zipped(MODEL | {"a": b"a"}), 24, (10).to_bytes(4, "little")),
    ],
    "is encrypted": [with_central_field(zipped(MODEL), 8, b"\1")],
    "not compressed with deflate": [zipped(MODEL, zipfile.ZIP_BZIP2)],
}
TOO_LARGE = {
    "once unpacked": [
        *(pack(MODEL | {"a": bytes(LIMIT_BYTES)}) for pack in (gzipped, zipped)),
        gzipped({f".{number}": bytes(LIMIT_BYTES // 2) for number in range(3)}),
    ],
    "--max-upload-bytes": [tarred({"a": bytes(LIMIT_BYTES)})],
    "more than 10000 entries": [zipped({f".{n}": b"" for n in range(10_001)}, zipfile.ZIP_STORED)],
    "more than 10000 folders": [zipped({f"{n}/" + "a/" * 14 + "b": b"" for n in range(700)})],
    "description of its entries": [gzipped({"a" * 10**6: b""})],
}


@pytest.mark.parametrize(
    ("status", "message"),
    [*((400, each) for each in REFUSED), *((413, each) for each in TOO_LARGE)],
)
def test_a_refused_archive_leaves_nothing(server, models, status, message):
    before = sorted(models.parent.rglob("*"))
    for archive in (REFUSED | TOO_LARGE)[message]:
        with refused(status, message):
            upload(server, "new", 9, archive)
    assert sorted(models.parent.rglob("*")) == before
    assert [each.name for each in server.cache.iterdir() if "-copy-" not in each.name] == []


@pytest.mark.parametrize(
    ("name", "version", "status", "message"),
    [
        ("lone", 1, 409, "DELETE it first"),
        ("lone", 2, 400, "its only version is 1"),
        ("code", 2, 400, "only graphs are uploaded"),
    ],
)
def test_it_goes_only_where_a_numbered_folder_can(server, name, version, status, message):
    with refused(status, message):
        upload(server, name, version, zipped(MODEL))


def test_a_model_that_only_looks_like_a_tar_file(server):
    model = zoo.matmul(WIDTH, 8)
    model.doc_string = "x" * 400
    content = model.SerializeToString()
    upload(server, "mustard", 1, content[:257] + b"ustar" + content[262:])
    assert fill_of(server, "mustard") == 8


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-czf", "--format=pax -cf", "--sparse -cf"])
def test_what_the_tar_command_makes(server, tmp_path, flags):
    for name, content in with_weights(3).items():
        write(tmp_path / "out" / name, content)
    os.truncate(write(tmp_path / "out" / ("é" * 100), b"x"), 2**20)
    run(program("tar"), *flags.split(), tmp_path / "packed", "-C", tmp_path, "out")
    upload(server, "by-tar", 1, (tmp_path / "packed").read_bytes())
    assert fill_of(server, "by-tar") == 3


@pytest.mark.skipif("EXPORT_FOLDER" not in os.environ, reason="EXPORT_FOLDER names no export")
def test_a_real_export_of_a_picture_model(start_server, tmp_path):
    """EXPORT_FOLDER has PyTorch's model.onnx and model.onnx.data, for 224 by 224 pixels."""
    export, server = Path(os.environ["EXPORT_FOLDER"]), start_server(tmp_path, WITH_ADMIN)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    pixels = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    inputs = {session.get_inputs()[0].name: pixels}
    for version, pack in enumerate((tarred, gzipped, zipped), 1):
        assert upload(server, "real", version, pack(contents(export)))["state"] == "READY"
        outputs = CLIENTS["v2-grpc-raw"](server).infer("real", inputs, version=str(version))
        for found, expected in zip(outputs.values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
