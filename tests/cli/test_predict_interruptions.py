"""A job that is interrupted, or whose server goes away."""

import gzip
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from onnxserve.cli.files import database, parquet_output
from onnxserve.cli.remote import Remote
from support.folders import ADMIN, NO_POLL, names_here, put_model, write
from support.server import Server, free_ports, wait_until
from support.traffic import WIDTH, fill_of

pytestmark = pytest.mark.slow

NUMBERS = "id,x\n" + "".join(f"é{n},{'bad' if n % 7 == 3 else n}\n" for n in range(20))
FLAGS = ("--keep=id", "--chunk-rows=2", "--rejects=bad.csv")
# The command, which stands still before its tenth request.
STOPS_MIDWAY = """
import itertools, signal
from onnxserve.cli.main import main
from onnxserve.cli.remote import Remote

def post(*arguments, send=Remote.post, numbers=itertools.count(1)):
    if next(numbers) == 10:
        signal.raise_signal(signal.SIGSTOP)
    return send(*arguments)

Remote.post = post
main()
"""


@pytest.fixture
def posts(monkeypatch):
    """The bodies that are sent. `posts.before[n]` is called before the one of that index."""
    post, bodies = Remote.post, type("Bodies", (list,), {"before": {}})()

    def counted(remote, path, body, *rest):
        bodies.before.pop(len(bodies), lambda: None)()
        bodies.append(body)
        return post(remote, path, body, *rest)

    monkeypatch.setattr(Remote, "post", counted)
    return bodies


def interrupt(number=signal.SIGINT):
    return lambda: signal.raise_signal(number)


@pytest.mark.parametrize(
    ("number", "output"),
    [(signal.SIGINT, "out.csv"), (signal.SIGTERM, "out.parquet"), (signal.SIGTERM, "out.json")],
)
def test_it_goes_on_where_it_stopped_and_gives_the_same(predict, posts, number, output):
    predict("single", NUMBERS, *FLAGS, "-o", output)
    whole, sent = [Path(name).read_bytes() for name in (output, "bad.csv")], posts[:]
    write(Path(output), "earlier")
    posts.clear()
    posts.before |= {3: interrupt(number), 7: interrupt(number)}
    for _ in range(2):
        assert predict("single", None, *FLAGS, "-o", output)[1] == 128 + number
        assert "run the same command again" in predict.notes_before_failure
        assert Path(output).read_text() == "earlier"
    with next(Path().glob(".onnxserve-*/journal")).open("ab") as journal:
        journal.write(b'[[16,17],{"id":["')  # As a kill may leave it.
    assert "going on after the 14 rows" in predict("single", NUMBERS, *FLAGS, "-o", output)[1]
    assert [Path(name).read_bytes() for name in (output, "bad.csv")] == whole and posts == sent
    assert names_here() == ["bad.csv", "in.csv", output]


@pytest.mark.parametrize("change", ["input", "set of flags", "model"])
def test_it_starts_again_when_the_job_is_another(predict, posts, table_server, change):
    name = f"resumed-{change[0]}"

    def serve(fill):
        put_model(table_server.folder / name / "1/model.onnx", fill)
        table_server.http.post(f"/v2/repository/models/{name}/load", headers=ADMIN)
        wait_until(lambda: fill_of(table_server, name) == fill)

    serve(1)
    content, flags = ("1," * WIDTH + "\n") * 3, ["--chunk-rows=1"]
    posts.before[2] = interrupt()
    predict(name, content, *flags, "-o", "out.csv")
    if change == "model":
        serve(2)
    content = content.replace("1", "2", change == "input")
    flags += ["--footer-rows=2"] * (change == "set of flags")
    assert f"had another {change}," in predict(name, content, *flags, "-o", "out.csv")[1]
    assert Path("out.csv").read_text() == predict(name, content, *flags)[0]


def test_rows_that_were_rejected_are_not_lost_by_going_on_without_the_flag(predict, posts):
    posts.before[4] = interrupt()
    predict("single", NUMBERS, *FLAGS, "-o", "out.csv")
    assert "row 5, column 2" in predict("single", NUMBERS, *FLAGS[:2], "-o", "out.csv")[1]
    assert names_here() == ["in.csv"]


def test_a_second_run_is_refused_and_a_killed_one_is_cleared_up(predict, table_server, tmp_path):
    content, flags = (
        "x\n" + "1\n2\n" * 100,
        ("--chunk-rows=10", "--rejects=bad.csv", "-o", "out.csv"),
    )
    write(tmp_path / "in.csv", content)
    (temporary := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", STOPS_MIDWAY, "predict", table_server.url, "single", "in.csv"]
    command += ["--api-key=k", *flags]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}
    ) as run:
        try:
            assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1])
            assert "another run is writing" in predict("single", None, *flags)[1]
        finally:
            run.kill()
    assert "going on after" in predict("single", None, *flags)[1]
    assert Path("out.csv").read_text() == '"x"\n' + "1.0\n2.0\n" * 100
    assert names_here() == ["bad.csv", "in.csv", "out.csv", "tmp"]
    assert not any(temporary.iterdir())


def test_work_that_nobody_came_back_for_is_cleared(predict, posts):
    for output in ("old.csv", "new.csv"):
        posts.before[len(posts) + 1] = interrupt()
        predict("single", NUMBERS, *FLAGS, "-o", output)
        if output == "old.csv":
            old = list(Path().glob(".onnxserve-*/**/*")) + list(Path().glob(".onnxserve-*"))
    for path in old:
        os.utime(path, (0, time.time() - 8 * 24 * 3600))
    predict("single", NUMBERS, *FLAGS, "-o", "other.csv")
    (left,) = Path().glob(".onnxserve-*")
    assert left not in old


def test_a_killed_runs_folder_with_no_answers_goes_with_the_next_run(predict, tmp_path):
    kept = write(tmp_path / f".onnxserve-{'a' * 16}/journal", "{}")
    for file in (kept, write(tmp_path / f".onnxserve-{'b' * 16}/output", "half")):
        for path in (file, file.parent):
            os.utime(path, (0, time.time() - 3600))
    predict("single", NUMBERS, *FLAGS, "-o", "out.csv")
    assert list(tmp_path.glob(".onnxserve-*")) == [kept.parent]


@pytest.mark.parametrize("name", [".onnxserve-models", ".onnxserve-tmp-0123456789ab"])
def test_old_folders_that_are_no_jobs_are_left_alone(predict, tmp_path, name):
    file = write(tmp_path / name / "model.onnx", "precious")
    for path in (file, file.parent):
        os.utime(path, (0, 0))
    assert predict("single", NUMBERS, *FLAGS, "-o", "out.csv")[0] == ""
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_parquet_costs_no_answers(predict, posts, monkeypatch):
    def path_of(file):
        is_output = not os.fstat(file.fileno()).st_size and not file.tell()
        return "/dev/full" if is_output else database.path_of(file)

    with monkeypatch.context() as full:
        full.setattr(parquet_output, "path_of", path_of)
        assert "No space left" in predict("single", NUMBERS, *FLAGS, "-o", "out.parquet")[1]
    posts.clear()
    assert "going on after the 20" in predict("single", None, *FLAGS, "-o", "out.parquet")[1]
    assert not posts


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_named(predict, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b", 0))  # noqa: SIM115
        failure = predict("single", gzip.compress(b"PAR1"), "-o", "o.csv", name="a.parquet.gz")[1]
    assert "(TMPDIR): No space left" in failure


def test_it_waits_out_a_restart_but_not_for_ever(predict, posts, table_server, monkeypatch):
    model = table_server.folder / "single.onnx"
    ports = (f"--http-port={free_ports(1)[0]}", "--grpc-port=0")
    expected, servers = predict("single", NUMBERS, *FLAGS)[0], []

    def start():
        servers.append(Server(model, "--workers=1", NO_POLL, ports=ports))

    try:
        start()
        monkeypatch.setattr(table_server, "http_address", servers[0].start().http_address)
        posts.before[len(posts) + 3] = servers[0].close
        assert (
            "after a wait of 0.2" in predict("single", None, *FLAGS, "--wait=.2", "-o", "o.csv")[1]
        )
        assert "no answer from" in predict("single", None, *FLAGS, "-o", "o.csv")[1]
        start()
        posts.before[len(posts) + 2] = lambda: (servers[1].close(), start())
        notes = predict("single", None, *FLAGS, "--wait=60", "-o", "o.csv")[1]
    finally:
        for server in servers:
            server.close()
    assert notes.count("waiting up to 60 seconds") == notes.count("answers again") >= 1
    assert "going on after the 6 rows" in notes
    assert Path("o.csv").read_text("utf-8-sig") == expected
