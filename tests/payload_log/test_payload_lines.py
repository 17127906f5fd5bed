"""What the payload log holds, as DuckDB, pandas and whoever replays it read that."""

import base64
import gzip
import json
import re
import sys
import uuid

import duckdb
import numpy as np
import pandas
import pytest

from support import sequences, v2, zoo
from support.clients import CLIENTS
from support.colour_models import picture, put_task_models
from support.doc_examples import aimed_at
from support.folders import NO_POLL, write
from support.metrics import metric
from support.pipelines import answer, put_chain, put_code, scaling
from support.programs import run
from support.raw_http import RawConnection, head
from support.server import ROOT, Server, wait_until
from support.stubs import InferenceStub
from support.text_models import put_text_model

PAGE = (ROOT / "docs/monitoring.md").read_text()
TOTAL = """g (float[1] x, float[1] s) => (float[1] y, float[1] sn) {
    sn = Add(s, x)
    y = Identity(sn)
}"""
ODD = 'a "b" %41?\u00e9'


class Logged:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self._seen = len(self._lines())

    def _lines(self):
        text = b"".join(path.read_bytes() for path in sorted(self.folder.glob("*.jsonl")))
        return text.split(b"\n")[:-1]

    def next(self, count=1):
        """The lines that have come since the last call, which must be that many."""
        wait_until(lambda: len(self._lines()) >= self._seen + count)
        fresh, self._seen = self._lines()[self._seen :], self._seen + count
        assert len(fresh) == count
        return sorted(map(json.loads, fresh), key=lambda line: line["time"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logged") / "payloads"


@pytest.fixture(scope="module")
def logging_server(folder):
    models = put_task_models(folder.with_name("models"))
    put_text_model(models / "words")
    for name in ("double", ODD):
        write(models / name / "3/model.onnx", scaling(2))
    write(models / "apart.onnx", scaling(3))
    write(models / "apart.yaml", "placement: process")
    for version in (1, 2, 3):
        write(models / f"released/{version}/model.onnx", scaling(version))
    release = "{version_labels: {canary: 2}, traffic: {1: 100}, shadow: 3}"
    write(models / "released/release.yaml", release)
    put_chain(models / "chain", "double", "apart")
    put_code(models / "code", "def predict(inputs, models): return models['double'](inputs)")
    zoo.save(zoo.from_text(TOTAL), models / "total.onnx")
    write(models / "total.yaml", "state: {s: sn}")
    for name in ("to_number", "loop", "sequence"):
        zoo.write(models, name)
    flags = ("--workers=2", "--allow-python", NO_POLL, f"--payload-log={folder}")
    with Server(models, "--demo", *flags) as server:
        yield server
        assert server.errors() == ""


@pytest.fixture
def logged(logging_server, folder):
    return Logged(logging_server, folder)


def body(line, which):
    is_text = line[f"{which}_encoding"] == "utf-8"
    return line[which].encode() if is_text else base64.b64decode(line[which])


def replayed(server, line):
    """The reply to the line's request, sent again from nothing but the line."""
    headers, request = json.loads(line["request_headers"]), body(line, "request")
    if line["transport"] == "http":
        return server.http.post(line["path"], content=request, headers=headers).content
    call = server.channel.stream_stream(line["path"])
    metadata = [each for each in headers.items() if each[0].startswith("x-")]
    (reply,) = call(iter([request]), timeout=60, metadata=metadata)
    if line["path"].endswith("StreamInfer"):
        reply = v2.v2_pb.ModelStreamInferResponse.FromString(reply).infer_response
        del reply.parameters["triton_final_response"]
    return reply


def assert_replays(logged, lines):
    for line in lines:
        reply = body(line, "reply")
        if line["path"].endswith("StreamInfer"):
            reply = v2.v2_pb.ModelInferResponse.FromString(reply)
        assert replayed(logged.server, line) == reply != b""
    logged.next(len(lines))


@pytest.mark.parametrize("client", CLIENTS)
def test_every_dialect_is_logged_and_replays(logged, client):
    x = np.float32([[0.1, -2, np.inf]])
    CLIENTS[client](logged.server).infer("double", {"x": x})
    (line,) = logged.next()
    assert (line["model"], line["version"], line["outcome"]) == ("double", 3, "success")
    assert line["transport"] == ("grpc" if "grpc" in client else "http")
    assert line["request_encoding"] == ("utf-8" if "json" in client else "base64")
    assert json.loads(line["inputs"]) == {"x": [[0.1, -2, "Infinity"]]}
    assert json.loads(line["outputs"]) == {"y": [[0.2, -4, "Infinity"]]}
    assert uuid.UUID(line["request_id"])
    assert_replays(logged, [line])


def test_tasks_are_logged_and_replay(logged):
    http, red = logged.server.http, picture("red")
    replies = [
        http.post("/models/colours?top_k=1", content=red),
        http.post("/models/colours", files={"file": ("red.png", red)}),
        http.post("/models/moods", json={"inputs": "a b"}),
        http.post("/v1/embeddings?unread=1", json={"model": "words", "input": ["a", "b c"]}),
        http.post("/models/words/embed", json={"inputs": "a\u2028b"}),
        http.post("/v1/models/means:predict", json={"instances": [{"b64": b64(red)}]}),
    ]
    lines = logged.next(len(replies))
    for line, reply in zip(lines, replies, strict=True):
        assert (reply.status_code, body(line, "reply")) == (200, reply.content)
        assert line["request_id"] == reply.headers["x-ms-request-id"]
    assert [lines[0]["path"], lines[3]["path"]] == ["/models/colours?top_k=1", "/v1/embeddings"]
    assert_replays(logged, lines)


def b64(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize(("model", "factor"), [("apart", 3), ("chain", 6), ("code", 2)])
def test_every_kind_of_model_has_one_line(logged, model, factor):
    assert answer(logged.server, model) == factor
    (line,) = logged.next()
    assert (line["model"], json.loads(line["outputs"])) == (model, {"y": [[factor, 0, 0]]})


def test_a_line_has_the_version_that_answered_and_a_shadow_has_none(logged):
    assert answer(logged.server, "released") == 1
    wait_until(lambda: metric(logged.server.http, "onnxserve_shadow_requests_total"))
    assert answer(logged.server, "released/labels/canary") == 2
    assert [(line["model"], line["version"]) for line in logged.next(2)] == [
        ("released", 1),
        ("released", 2),
    ]


@pytest.mark.grpc
def test_each_member_of_a_group_has_its_own_line_also_when_one_fails(logged):
    texts = [*map(str, range(20)), "no number"]
    requests = [
        v2.grpc_request("to_number", {"x": np.array([text], object)}, id=text) for text in texts
    ]
    requests += [v2.grpc_request("double", {"x": np.float32([[n, 0, 0]])}) for n in range(20)]
    call = InferenceStub(logged.server.channel).ModelStreamInfer
    assert len(list(call(iter(requests), timeout=60))) == len(requests)
    lines = logged.next(len(requests))
    assert [body(line, "request") for line in lines] == [r.SerializeToString() for r in requests]
    assert len({line["request_id"] for line in lines}) == 1
    assert [json.loads(line["outputs"]) for line in lines] == [
        *({"y": [n]} for n in range(20)),
        None,
        *({"y": [[2 * n, 0, 0]]} for n in range(20)),
    ]
    assert [json.loads(line["inputs"])["x"][0][0] for line in lines[21:]] == list(range(20))
    assert (lines[20]["outcome"], lines[20]["reply"]) == ("invalid", "")
    assert "Cast" in lines[20]["error"]


def test_a_sequence_replays_step_by_step(logged):
    for flags, total in (({"start": True}, 2), ({}, 4), ({"end": True}, 6)):
        assert sequences.step(logged.server, "total", {"x": [2]}, "call-7", **flags) == [total]
    lines = logged.next(3)
    assert {line["sequence_id"] for line in lines} == {"call-7"}
    assert_replays(logged, lines)


def test_large_compressed_and_oddly_named_requests_replay(logged):
    http, rows = logged.server.http, [[1.5, 2.5, 3.5]] * 30_000
    reply = http.post(
        "/v2/models/double/infer",
        content=gzip.compress(
            json.dumps({"inputs": [v2.described("x", np.float32(rows)) | {"data": rows}]}).encode()
        ),
        headers={"content-encoding": "gzip", "accept-encoding": "gzip"},
    )
    assert reply.headers["content-encoding"] == "gzip"
    http.post("/v1/models/a%20%22b%22%20%2541%3F%C3%A9:predict", json={"instances": rows[:1]})
    http.post("/v1/models/sequence:predict", json={"inputs": {"items": [[1]], "last": [2]}})
    large, odd, listed = lines = logged.next(3)
    assert (body(large, "reply"), large["inputs"]) == (reply.content, "null")
    assert "content-encoding" not in large["request_headers"] + large["reply_headers"]
    assert (odd["model"], odd["outcome"]) == (ODD, "success")
    assert json.loads(listed["outputs"]) == {"longer": [[1], [2]], "length": 1}
    assert_replays(logged, lines)


def test_refusals_and_callers_who_leave(logged):
    server = logged.server
    assert answer(server, "absent")[0] == 404
    reply = server.http.post("/v2/models/double/infer", content=b'{"\xff\n')
    (line,) = logged.next()
    assert (line["outcome"], line["error"]) == ("invalid", reply.json()["error"])
    assert body(line, "request") == b'{"\xff\n'
    with RawConnection(server) as connection:
        sent = json.dumps({"inputs": {"steps": [2**62]}}).encode()
        connection.send(head("/v1/models/loop:predict", f"Content-Length: {len(sent)}") + sent)
        server.wait_until_busy()
    (line,) = logged.next()
    assert (line["outcome"], body(line, "request")) == ("cancelled", sent)


@pytest.mark.grpc
def test_no_key_is_written_wherever_it_is_sent(logged, folder):
    key, http = "k3y-of-the-caller", logged.server.http
    headers = {"authorization": f"Bearer {key}", "x-request-id": key, "cookie": "other-secret"}
    for path, document in [
        ("/v1/models/double:predict?token=other-secret", {"instances": [[1, 2, 3]]}),
        ("/v1/models/to_number:predict", {"instances": [key]}),
        ("/models/moods?token=other-secret", {"inputs": "a"}),
        (f"/models/moods?user={key}", {"inputs": "a"}),
    ]:
        http.post(path, json=document, headers=headers)
    request = v2.grpc_request("double", {"x": np.float32([[1, 2, 3]])}, id=key)
    InferenceStub(logged.server.channel).ModelInfer(request, metadata=list(headers.items()))
    lines = logged.next(5)
    assert all(line["key_masked"] for line in lines)
    everything = b"".join(path.read_bytes() for path in folder.iterdir())
    everything += b"".join(body(line, which) for line in lines for which in ("request", "reply"))
    assert key.encode() not in everything and b"other-secret" not in everything
    assert v2.v2_pb.ModelInferRequest.FromString(body(lines[4], "request")).id == "*" * len(key)
    assert not any(path.stat().st_mode & 0o007 for path in (folder, *folder.iterdir()))


def test_a_key_is_hidden_when_it_is_escaped_or_cut_short(logged):
    key, http = "s3cr3t+of/the=" + "c4ller" * 20, logged.server.http
    headers = {"authorization": f"Bearer {key}"}
    http.post("/models/moods", params={"user": key}, json={"inputs": "a"}, headers=headers)
    for old, new in (("+", "+"), ("/", r"\/"), ("+", r"\u002B"), ("=", r"\u003d")):
        content = '{"instances": [{"for ' + key.replace(old, new) + '": 1}]}'
        http.post("/v1/models/double:predict", content=content, headers=headers)
    lines = logged.next(5)
    assert sum("'for ****" in line["error"] for line in lines) == 4
    for line in lines:
        assert line["key_masked"] and not re.search("s3cr3t|c4ller", json.dumps(line))


def test_hiding_a_key_spoils_no_json_and_drops_no_line(logged):
    for key in (b"123456", b'{"x":[[', b"\xa9abcde"):
        logged.server.http.post(
            "/v1/models/double:predict",
            json={"instances": [{"éabcde": 1}] if key[0] > 127 else [[0.123456, 2, 3]]},
            headers={"authorization": b"Bearer " + key},
        )
        (line,) = logged.next()
        assert json.loads(line["inputs"]) is None


def test_all_workers_write_to_one_file_and_are_counted(logged, folder):
    server = logged.server
    for worker in server.workers():
        with server.only_running(worker):
            sent = server.on_fresh_connections("/v1/models/double:predict", {"inputs": [[1, 2, 3]]})
            assert set(sent) == {200}
    assert len({line["request_id"][:24] for line in logged.next(32)}) == 2
    count = sum(path.read_bytes().count(b"\n") for path in folder.glob("*.jsonl"))
    counted = "onnxserve_payload_lines_total"
    wait_until(lambda: metric(server.http, counted, outcome="written") == count)
    assert metric(server.http, counted) == count


def test_duckdb_and_pandas_read_all_of_it(logged, folder, monkeypatch):
    """With whatever the other tests have left there."""
    CLIENTS["v2-grpc-raw"](logged.server).infer("iris", {"measurements": np.ones((1, 4), "f")})
    logged.next()  # The next may reach the other worker, which might write first.
    reply = logged.server.http.post(
        "/v1/models/iris:predict",
        json={"instances": [[1, 1, 1, 1]]},
        headers={"x-request-id": '007 "}'},
    )
    label = str(reply.json()["predictions"][0]["species"])
    logged.next()
    monkeypatch.chdir(folder.parent)
    paths = sorted(folder.glob("*.jsonl"))
    lines = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    described = set(re.findall(r"`(\w+)`", PAGE.partition("| Field |")[2].partition("\n\n")[0]))
    assert described >= set(lines[0])

    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
        counts = database.sql(re.search(r"```sql\n(.*?)```", PAGE, re.S)[1]).fetchall()
        assert [row for row in counts if row[0] == "iris"] == [("iris", 1, label, 2)]
        table = database.sql("SELECT * FROM 'payloads/*.jsonl'")
        types = dict(zip(table.columns, map(str, table.types), strict=True))
        assert types["time"].startswith("TIMESTAMP") and types["version"] == "BIGINT"
        assert table.select("request, reply").fetchall() == [
            (line["request"], line["reply"]) for line in lines
        ]
    frame = pandas.concat(pandas.read_json(path, lines=True, dtype=False) for path in paths)
    assert frame.to_dict("records") == [pytest.approx(line) for line in lines]
    assert frame["x_request_id"].iloc[-1] == '007 "}'


def test_the_replay_in_the_manual(logged, tmp_path):
    for rows in ([[1, 2, 3]], [[1]]):
        logged.server.http.post("/v1/models/double:predict", json={"instances": rows})
    CLIENTS["v2-rest-binary"](logged.server).infer("double", {"x": np.ones((1, 3), "f")})
    write(tmp_path / "payloads/some.jsonl", "\n".join(map(json.dumps, logged.next(3))))
    code = aimed_at(logged.server, re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    printed = run(sys.executable, "-c", code, cwd=tmp_path, env={"no_proxy": "*"})
    assert printed.splitlines() == ["success 200", "invalid 400", "success 200"]
    logged.next(3)
