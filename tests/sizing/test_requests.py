"""Each source of requests gives some that a real server answers as it should."""

import argparse
import contextlib
import gzip
import json
import time

import numpy as np
import pytest

from onnxserve.cli import bench
from onnxserve.cli.remote import Remote
from onnxserve.cli.sizing import request_files, requests
from onnxserve.cli.sizing.generator import Address, Generator
from onnxserve.core.errors import CommandFailed
from support import sequences
from support.clients import CLIENTS
from support.colour_models import picture, put_task_models
from support.folders import NO_POLL, write
from support.pipelines import scaling
from support.server import Server, wait_until
from support.text_models import put_text_model

ROW = [1.0, 2.0, 3.0]


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    home = tmp_path_factory.mktemp("sizing")
    models = put_task_models(home / "models")
    put_text_model(models / "vectors")
    put_text_model(models / "others")
    sequences.put_total(models / "total")
    write(models / "double/3/model.onnx", scaling(2))
    write(models / "triple/model.onnx", scaling(3))
    with Server(models, NO_POLL, f"--payload-log={home / 'log'}") as server:
        server.log = home / "log"
        yield server


@pytest.fixture
def remote(logged):
    with contextlib.closing(Remote(logged.url, None, 60)) as opened:
        yield opened


def model(remote, name):
    return requests.Model(name, "", remote.get_json(f"/v1/models/{name}/metadata"))


def read(remote, name, path, *flags):
    bench.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(["--requests", str(path), *flags])
    return request_files.read(arguments, model(remote, name), remote)


def replies(remote, workload):
    return [remote.post(each.path, each.body, each.headers).body for each in workload.requests]


def lines_of(logged, send, count):
    """The lines that the log gains."""

    def lines():
        texts = [path.read_text() for path in sorted(logged.log.glob("*.jsonl"))]
        return "".join(texts).split("\n")[:-1]

    def settled_count():
        marker = f"marker-{time.monotonic_ns()}"
        body, headers = {"instances": [ROW]}, {"x-request-id": marker}
        logged.http.post("/v1/models/triple:predict", json=body, headers=headers)
        return wait_until(lambda: [at for at, it in enumerate(lines(), 1) if marker in it])[0]

    before = settled_count()
    send()
    wait_until(lambda: len(lines()) >= before + count)
    return "".join(f"{line}\n" for line in lines()[before:])


@pytest.mark.parametrize(
    "name", ["double", "moods", "names", "vectors", "colours", "means", "total"]
)
def test_made_up_requests_work_under_load(logged, remote, name):
    described = model(remote, name)
    workload = requests.made_up(described, remote, may_have_samples=False)
    assert workload.origin.startswith("made up")
    is_task = workload.requests[0].path == f"/models/{name}"
    assert is_task == bool(described.metadata["task"])
    has_state = described.metadata["has_state"]
    with Generator(Address(logged.url), workload.requests, has_state, 8, lambda: None) as generator:
        result = generator.poisson(2000, 20, 30, time.perf_counter() + 60)
    assert (result.requests, result.failures) == (20, 0)


def test_samples_are_bodies_or_inputs(remote):
    workload = requests.from_samples(model(remote, "double"), [{"instances": [ROW]}, {"x": [ROW]}])
    answers = list(map(json.loads, replies(remote, workload)))
    assert answers == [{"predictions": [[2, 4, 6]]}, {"outputs": [[2, 4, 6]]}]


V2 = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": ROW}]}
BODY = json.dumps({"instances": [ROW]})


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("body.json", json.dumps({"instances": [ROW]}, indent=2), 1),
        ("BODY.JSON", BODY.encode("utf-16"), 1),
        ("v2.json", json.dumps(V2), 1),
        ("list.json", f"[{BODY}, {BODY}]", 2),
        ("bare.json", json.dumps([ROW]), 1),
        ("bodies.jsonl", f"\ufeff{BODY}\r\n\r\n{json.dumps(V2)}", 2),
        ("bodies.jsonl.gz", gzip.compress(f"{BODY}\n{BODY}\n{BODY}\n".encode()), 3),
        ("rows.jsonl", '{"x": [1, 2, 3]}\n{"x": [1, 2, 3]}\n', 2),
        ("rows.csv", "a;b;c\n1;2;3\n1;2;3\n", 2),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_files(remote, tmp_path, name, content, count):
    answers = replies(remote, read(remote, "double", write(tmp_path / name, content)))
    assert len(answers) == count
    assert all(b"[2.0,4.0,6.0]" in each for each in answers)


def test_a_table_gives_one_text_in_each_request(remote, tmp_path):
    file = write(tmp_path / "reviews.csv", "id,review\n1,a b\n2,c\n3,d\n")
    workload = read(remote, "moods", file, "--column=review")
    assert [json.loads(each.body)["inputs"] for each in workload.requests] == [
        ["a b"],
        ["c"],
        ["d"],
    ]
    assert [len(json.loads(each)) for each in replies(remote, workload)] == [1, 1, 1]


def test_an_array_is_sent_raw(remote, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([ROW]))
    (answer,) = replies(remote, read(remote, "double", tmp_path / "x.npy"))
    assert np.float32([2, 4, 6]).tobytes() in answer


def test_bodies_of_text_go_to_their_routes(remote, tmp_path):
    file = write(tmp_path / "texts.jsonl", '{"inputs": "a b"}\n{"input": "a b", "model": "x"}\n')
    vector, embeddings = map(json.loads, replies(remote, read(remote, "vectors", file)))
    assert embeddings["data"][0]["embedding"] == vector


def test_pictures(remote, tmp_path):
    for colour in ("blue", "red"):
        write(tmp_path / f"{colour}.png", picture(colour))
    answers = replies(remote, read(remote, "colours", tmp_path))
    assert [json.loads(each)[0]["label"] for each in answers] == ["blue", "red"]
    with pytest.raises(CommandFailed, match="'double' cannot take pictures"):
        read(remote, "double", tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f"{BODY}\n{{oops\n", "line 2 of .* is not valid JSON"),
        ("a.jsonl", f"{BODY}\n[1]\n", 'line 2 of .* has no "instances"'),
        ("a.json", "{oops", "not valid JSON"),
        ("a.jsonl.gz", "plain", "gzip"),
        ("a.csv", "a,b,c\n1,x,3\n", "row 2"),
    ],
)
def test_bad_files(remote, tmp_path, name, content, message):
    with pytest.raises(CommandFailed, match=message):
        read(remote, "double", write(tmp_path / name, content))


def test_a_payload_log_of_every_dialect_is_replayed_to_another_model(logged, remote, tmp_path):
    def send():
        for client in CLIENTS.values():
            client(logged).infer("double", {"x": np.float32([ROW])}, version="3")
        logged.http.post("/v1/models/double:predict", json={"instances": [[1]]})

    text = lines_of(logged, send, len(CLIENTS) + 1)
    write(tmp_path / "payloads-1.jsonl", text + text[:50])  # The last line is being written.
    workload = read(remote, "triple", tmp_path)
    assert len(workload.requests) == len(CLIENTS)
    assert "1 request that had failed" in workload.notes[0]
    assert "5 gRPC requests" in workload.notes[1]
    text = lines_of(logged, lambda: replies(remote, workload), len(CLIENTS))
    outputs = [json.loads(json.loads(line)["outputs"]) for line in text.splitlines()]
    assert outputs == [{"y": [[3, 6, 9]]}] * len(CLIENTS)


def test_a_payload_log_of_several_models(logged, remote, tmp_path):
    def send():
        logged.http.post("/v1/embeddings", json={"model": "vectors", "input": "a"})
        logged.http.post("/models/vectors/embed", json={"inputs": "a"})
        for step in (1, 2):
            headers = sequences.headers(7, start=step == 1, number=step)
            logged.http.post("/v1/models/total:predict", json={"instances": [[5]]}, headers=headers)

    text = lines_of(logged, send, 4)
    file = write(tmp_path / "all.jsonl", text)
    steps = read(remote, "total", file).requests
    assert [json.loads(each.body)["inputs"]["x"] for each in steps] == [[[5]], [[5]]]
    with pytest.raises(CommandFailed, match="'vectors', 'total', and none for 'others'"):
        read(remote, "others", file)
    workload = read(remote, "others", write(file, "".join(text.splitlines(True)[:2])))
    text = lines_of(logged, lambda: replies(remote, workload), 2)
    assert [json.loads(line)["model"] for line in text.splitlines()] == ["others"] * 2
