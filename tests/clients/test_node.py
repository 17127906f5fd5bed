"""The Node client. Most of the checks are in use_node_client.mjs."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from onnxserve.core.element_types import BY_NUMBER
from support import zoo
from support.colour_models import MEANS, colour_scores, mood_scores, picture
from support.folders import NO_POLL, put_model, write
from support.pipelines import put_code
from support.programs import program, run
from support.reference import run_directly
from support.releases import answering
from support.sequences import put_total
from support.server import ROOT, wait_until
from support.text_models import TABLE, ids_of, unit

pytestmark = pytest.mark.full

ARRAYS = {
    **{name: f"{name.title()}Array" for name in "int8 int16 int32 uint16 uint32".split()},
    "float": "Float32Array",
    "double": "Float64Array",
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
    "float16": "Uint16Array",
    "bfloat16": "Uint16Array",
}


@pytest.fixture
def check(node_project):
    script = shutil.copy(Path(__file__).with_name("use_node_client.mjs"), node_project)

    def check(case, server=None, **given):
        given["url"] = server and f"grpc://{server.grpc_address}"
        assert run(program("node"), script, case, json.dumps(given)) == "done\n"

    return check


def test_every_element_type(check, fragile):
    numbers = {name: n for name, n in zoo.RUNNABLE_TYPES.items() if n != TensorProto.STRING}
    tensors = {
        name: {
            "type": BY_NUMBER[number].name,
            "shape": [3, 5],
            "array": ARRAYS.get(name, "Uint8Array"),
            "hex": numpy_helper.from_array(zoo.sample(number, (3, 5))).raw_data.hex(),
        }
        for name, number in numbers.items()
    }
    check("types", fragile, tensors=tensors)


def test_onnxruntimes_answers(check, server):
    a, b = np.random.default_rng(0).standard_normal((2, 1, 3), np.float32)
    product = run_directly(zoo.MODELS["arithmetic"], {"a": a, "b": b})["product"]
    check("values", server, a=a[0].tolist(), b=b[0].tolist(), product=product.tobytes().hex())


def test_bytes_that_are_no_text_come_back_whole(check, start_server, tmp_path):
    files = {"file": "bytes[batch]"}
    put_code(
        tmp_path / "echo", "def predict(inputs, _): return inputs", inputs=files, outputs=files
    )
    check("bytes", start_server(tmp_path, "--allow-python"))


def test_refusals_are_typed(check, server):
    check("refusals", server)


def test_overload_is_retried(check, fragile, overload, refusals):
    with ThreadPoolExecutor() as threads:
        freed = threads.submit(lambda: wait_until(lambda: refusals() > 1) and overload())
        check("overload", fragile)
    assert freed.result()


def test_retry_after_and_the_deadline_over_rest(check):
    check("retryAfter")


def test_a_request_that_crashes_the_worker_is_not_sent_again(check, fragile):
    check("crash", fragile)
    wait_until(lambda: set(fragile.on_fresh_connections("/v2/health/ready")) == {200})


def test_keys_tls_and_embeddings(check, guarded, certificates):
    check(
        "access",
        grpcs=f"grpcs://{guarded.grpc_address}",
        https=f"https://{guarded.http_address}",
        folder=str(certificates),
        vector=unit(TABLE[ids_of("a b")].mean(axis=0)).tolist(),
    )


def test_pictures_and_text(check, tasks, tmp_path):
    check(
        "tasks",
        tasks,
        rest=f"http://{tasks.http_address}",
        red=str(write(tmp_path / "red.png", picture("red"))),
        scores={"red": colour_scores("red"), "a": mood_scores("a"), "pair": mood_scores("a", "b")},
    )


def test_a_users_code_is_type_checked(node_project):
    code = """import { Client, type Label, type Tensor, type Tls, tensor } from "onnxserve-client";
        const client = new Client("grpc://localhost:50051");
        const { y } = await client.predict("m", { x: tensor(Float32Array.of(1)) });
        if (y.type === "int64") y.data[0] satisfies bigint;
        (await client.metadata("m")).inputs[0].labels satisfies string[];
        (await client.metadata("m")).inputs[0].lables;
        client.predict("m", { x: { type: "float32", shape: [1], data: Float64Array.of(1) } });
        const own: Tensor<"float32"> = tensor(Float32Array.of(1));
        interface Outputs { y: Tensor<"int64"> }
        (await client.predict<Outputs>("m", { own })).y.data[0] satisfies bigint;
        client.predict("m", { pixels: tensor([Buffer.of(1)]) });
        (await client.runTask<Label[][]>("m", [["a", "b"]], { top_k: 1 }))[0][0].score.toFixed();"""
    write(node_project / "user.ts", code)
    modules = node_project / "clients/node/node_modules"
    options = "--noEmit --strict --skipLibCheck --lib es2022 --module nodenext".split()
    command = [modules / ".bin/tsc", *options, "--typeRoots", modules / "@types", "user.ts"]
    report = subprocess.run(command, cwd=node_project, capture_output=True, text=True).stdout
    assert [line[:9] for line in report.splitlines() if line[0] != " "] == [
        "user.ts(6",
        "user.ts(7",
    ]


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (ROOT / "clients/node/package-lock.json").read_text()


def test_sequences(check, start_server, tmp_path):
    check("sequences", start_server(put_total(tmp_path / "total")))


def test_labels_and_routing_keys(check, start_server, tmp_path):
    for version in (1, 2):
        put_model(tmp_path / f"m/{version}/model.onnx", version)
        zoo.save(MEANS, tmp_path / f"tints/{version}/model.onnx")
        config = f"task: image-embeddings\nimage: {{scale: {version}, normalize: false}}"
        write(tmp_path / f"tints/{version}/config.yaml", config)
    for name in ("m", "tints"):
        write(tmp_path / name / "release.yaml", "version_labels: {new: 2}\ntraffic: {1: 50, 2: 50}")
    server = start_server(tmp_path, NO_POLL, "--workers=1")
    keys = {key: answering(server, "m", x_routing_key=key) for key in "abcdefghijkl"}
    assert set(keys.values()) == {1, 2}
    check("release", server, keys=keys, rest=server.url, picture=picture((1, 1, 1)).hex())
