"""The payload log's sampling, its bounds, and disks that are full or slow."""

import fcntl
import json
import resource
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxserve.telemetry.payload_files import PayloadFiles
from support import sequences, v2, zoo
from support.clients import CLIENTS
from support.folders import NO_POLL, write
from support.metrics import metric
from support.pipelines import answer, post, scaling
from support.server import Server, wait_until
from support.stubs import InferenceStub

pytestmark = pytest.mark.slow

COUNT = "g (float[1] x, float[1] s) => (float[1] y, float[1] sn) { sn = Add(s, x) y = Neg(sn) }"


def lines_in(folder):
    texts = [path.read_bytes() for path in sorted(folder.glob("payloads-*.jsonl"))]
    assert all(text.endswith(b"\n") for text in texts)
    return [json.loads(line) for text in texts for line in text.splitlines()]


def counted(server, outcome):
    return metric(server.http, "onnxserve_payload_lines_total", outcome=outcome)


@pytest.fixture(scope="module")
def logging(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    model = write(folder / "m.onnx", scaling(2))
    with Server(model, NO_POLL, f"--payload-log={folder / 'log'}") as server:
        yield server, folder / "log"


def send_mebibytes(server, size):
    x = np.ones((int(size * 2**20) // 12, 3), np.float32)
    assert (CLIENTS["v2-rest-binary"](server).infer("m", {"x": x})["y"] == 2).all()


def send_until_written(server):
    before = counted(server, "written")
    assert answer(server, "m") == 2
    wait_until(lambda: counted(server, "written") > before)


def test_a_full_disk_drops_whole_lines_and_fails_no_request(logging):
    server, folder = logging
    send_until_written(server)
    (worker,), before = server.workers(), lines_in(folder)
    limits = worker.rlimit(resource.RLIMIT_FSIZE)
    # Part of the next line fits, as on a disk that fills up.
    worker.rlimit(resource.RLIMIT_FSIZE, (len(json.dumps(before[-1])) * 3 // 2, limits[1]))
    try:
        assert [answer(server, "m") for _ in range(5)] == [2] * 5
        wait_until(lambda: counted(server, "error") == 5)
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, limits)
    assert lines_in(folder) == before
    server.wait_for_log("the payload log is dropping lines")
    send_until_written(server)
    assert len(lines_in(folder)) == len(before) + 1


def test_a_disk_that_stalls_holds_up_no_request_and_bounded_memory(logging):
    server, folder = logging
    before = counted(server, "written")
    with (folder / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(12):
            send_mebibytes(server, 3.5)
        assert (counted(server, "backlog"), counted(server, "written")) == (3, before)
    wait_until(lambda: counted(server, "written") == before + 9)
    send_mebibytes(server, 3.5)
    wait_until(lambda: counted(server, "written") == before + 10)
    assert len(list(folder.glob("*.jsonl"))) >= 2


def test_a_payload_that_is_too_large_is_counted(logging):
    server, _ = logging
    for size in (5, 9):  # With its reply, and by itself.
        send_mebibytes(server, size)
    assert counted(server, "too_large") == 2


def test_the_folder_may_be_deleted(logging):
    server, folder = logging
    shutil.rmtree(folder)
    send_until_written(server)
    assert len(lines_in(folder)) == 1


def test_a_share_is_taken_sequences_whole_and_the_last_lines_at_exit(start_server, tmp_path):
    write(tmp_path / "models/m.onnx", scaling(2))
    zoo.save(zoo.from_text(COUNT), tmp_path / "models/count.onnx")
    write(tmp_path / "models/count.yaml", "state: {s: sn}")
    flags = (f"--payload-log={tmp_path / 'log'}", "--payload-log-rate=0.25", "--api-key=first")
    server = start_server(tmp_path / "models", *flags)
    request = v2.grpc_request("m", {"x": np.ones((1, 3), np.float32)})
    steps = [
        sequences.message("count", {"x": np.float32([1])}, number, start=at == 0, end=at == 2)
        for number in range(1, 101)
        for at in range(3)
    ]
    assert all(type(each) is dict for each in sequences.streamed(server, steps))
    assert post(server, "m", [[1, 2, 3]]).status_code == 401
    call = InferenceStub(server.channel).ModelStreamInfer
    assert len(list(call(iter([request] * 1000), metadata=sequences.METADATA))) == 1000
    server.channel.close()
    server.process.terminate()
    assert server.process.wait(timeout=30) == 0

    by_sequence = Counter(line["sequence_id"] for line in lines_in(tmp_path / "log"))
    assert 170 < by_sequence.pop("") < 330  # Nearly six standard deviations.
    assert 10 < len(by_sequence) < 45 and set(by_sequence.values()) == {3}


def test_it_is_off_by_default(server):
    assert metric(server.http, "onnxserve_payload_lines_total") is None


def test_writers_that_share_a_folder_keep_its_bound_and_the_newest_lines(tmp_path):
    other = write(tmp_path / "payloads-notes.jsonl.txt", bytes(100_000))

    def keep_writing(name):
        files = PayloadFiles(tmp_path, 80_000)
        for number in range(0, 300, 3):
            lines = [b'{"%b": %d, "": "%b"}\n' % (name, number + at, b"x" * 500) for at in range(3)]
            assert sum(files.append(lines)) == 3

    with ThreadPoolExecutor(3) as writers:
        list(writers.map(keep_writing, (b"a", b"b", b"c")))
    sizes = [path.stat().st_size for path in tmp_path.glob("*.jsonl")]
    assert 60_000 < sum(sizes) <= 80_000 and max(sizes) <= 10_000 and other.exists()
    for name in "abc":
        kept = [line[name] for line in lines_in(tmp_path) if name in line]
        assert kept == list(range(300 - len(kept), 300))


def test_a_lower_bound_holds_from_the_first_line_after_a_restart(tmp_path):
    for hour in range(10):
        write(tmp_path / f"payloads-20000101T0{hour}0000.000000Z.jsonl", b"0\n" * 10_000)
    list(PayloadFiles(tmp_path, 2**30).append([b"1\n"]))
    list(PayloadFiles(tmp_path, 80_000).append([b"2\n"]))
    assert 60_000 <= sum(path.stat().st_size for path in tmp_path.glob("*.jsonl")) <= 80_000
    assert lines_in(tmp_path)[-2:] == [1, 2]


@pytest.mark.parametrize("is_same_hour", [True, False])
def test_part_of_a_line_that_a_killed_writer_left_is_taken_away(tmp_path, is_same_hour):
    files = PayloadFiles(tmp_path, 2**30)
    list(files.append([b"1\n"]))
    (path,) = tmp_path.glob("*.jsonl")
    path.write_bytes(b'1\n{"' + b"x" * 3 * 2**20)
    if not is_same_hour:
        path = path.rename(tmp_path / "payloads-20000101T000000.000000Z.jsonl")
        write(tmp_path / ".lock", path.name)
    list(files.append([b"2\n"]))
    assert lines_in(tmp_path) == [1, 2]
    assert is_same_hour or path.read_bytes() == b"1\n"


def test_what_cannot_work_stops_the_start(refusal, tmp_path):
    file = write(tmp_path / "file", "")
    assert "is not a folder" in refusal("serve", "--demo", f"--payload-log={file}")
    assert "Not a directory" in refusal("serve", "--demo", f"--payload-log={file}/log")
    assert "is empty" in refusal("serve", "--demo", "--payload-log=")
    for rate in ("10", "10%", "-1", "nan"):
        assert "from 0 to 1" in refusal("serve", "--demo", f"--payload-log-rate={rate}")
