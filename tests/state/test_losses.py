"""Sequences that a worker's end or an update takes away."""

import asyncio
import json
import time

import pytest

from onnxserve import InvalidInput
from onnxserve.config.model_config import SequencesConfig
from onnxserve.core.sequences import SequenceStep
from onnxserve.scheduling.sequence_table import HeldState, SequenceTable
from onnxserve.telemetry.statistics import SequenceStatistics
from support import zoo
from support.folders import QUICK_POLL, write
from support.metrics import metric
from support.raw_http import RawConnection, head
from support.refusals import refused
from support.sequences import headers, put_total, step
from support.server import Server, wait_until

pytestmark = pytest.mark.slow

# Its output can be large enough to show in the memory that its process shares.
LONG = """g (int64[1] size, float[1] s) => (float[n] y, float[1] sn) <float[1] third = {0.3333}> {
    sn = Add(s, third)
    y = Expand(sn, size)
}"""
CLOSED = "onnxserve_sequences_closed_total"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    put_total(folder / "total")
    zoo.save(zoo.from_text(LONG), folder / "long/1/model.onnx")
    write(folder / "long/config.yaml", "{state: {s: sn}, sequences: {drain_timeout_s: 0.1}}")
    return folder


@pytest.fixture(scope="module")
def losing(folder):
    with Server(folder, "--workers=1", "--access-log", QUICK_POLL) as running:
        yield running


def test_a_workers_end_loses_only_the_sequence_that_it_was_answering(losing):
    for own in (1, 2):
        step(losing, "long", {"size": [1]}, own, start=True)
    (worker,), processes = losing.workers(), losing.model_processes()

    def shared_bytes():
        return sum(each.memory_info().shared for each in processes)

    before, body = shared_bytes(), b'{"inputs": {"size": [10000000]}}'
    lines = "x-sequence-id: 1", f"Content-Length: {len(body)}"
    with RawConnection(losing) as caller:
        # The worker passes the step on, and stands still before the answer can come.
        for each in processes:
            each.suspend()
        caller.send(head("/v1/models/long:predict", *lines) + body)
        losing.on_fresh_connections("/v2/health/live")  # The step came before these.
        worker.suspend()
        for each in processes:
            each.resume()
        wait_until(lambda: shared_bytes() > before + 20e6)
        worker.kill()
        assert caller.is_closed()
    wait_until(lambda: losing.http.get("/v1/models/long/metadata").is_success, pause_s=0.1)
    with refused(400, "it was lost, because a worker ended"):
        step(losing, "long", {"size": [1]}, 1)
    assert step(losing, "long", {"size": [1]}, 2, end=True) == pytest.approx([0.6666])
    assert metric(losing.http, CLOSED, model="long", cause="lost") == 1


def test_an_old_version_goes_when_its_time_to_drain_is_up(losing, folder):
    lost = metric(losing.http, CLOSED, model="long", cause="lost")
    step(losing, "long", {"size": [1]}, 3, start=True)
    zoo.save(zoo.from_text(LONG), folder / "long/2/model.onnx")
    wait_until(lambda: metric(losing.http, CLOSED, model="long", cause="lost") > lost, 60, 0.2)
    with refused(400, "must specify the START flag"):
        step(losing, "long", {"size": [1]}, 3)
    assert metric(losing.http, "onnxserve_sequences", model="long") == 0
    assert metric(losing.http, "onnxserve_sequence_state_bytes", model="long") == 0


@pytest.mark.parametrize("is_start", [True, False])
@pytest.mark.parametrize("counts", [True, False])
def test_a_restart_on_a_new_version_ends_the_old_sequence_also_during_a_step(counts, is_start):
    """Otherwise its steps would go on from the old state once the new version had crashed."""

    async def use():
        table, key = SequenceTable("m", SequencesConfig(), 1000, SequenceStatistics), (b"", "7")

        def begin_step(is_start=False):
            sequence = table.take(SequenceStep(key, is_start, False, 0), 1, time.monotonic_ns())
            table.set_aside(sequence, HeldState((), (), 4))
            return sequence

        table.decide(begin_step(is_start=True), True)
        under_way = begin_step(is_start)
        table.note_start_elsewhere(key, time.monotonic_ns())
        table.decide(under_way, counts)
        with pytest.raises(InvalidInput, match="started again on another version"):
            begin_step()

    asyncio.run(use())


def test_the_access_log_names_a_sequence_that_is_refused(losing):
    own = 'a "b" {c}'
    losing.http.post("/v1/models/total:predict", json={"inputs": [[1]]}, headers=headers(own))

    def logged():
        lines = [json.loads(line) for line in losing.errors().split("\n")[:-1]]
        return [line["status"] for line in lines if line.get("sequence_id") == own]

    assert wait_until(logged) == [400]
