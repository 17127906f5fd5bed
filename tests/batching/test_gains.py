"""What a batcher learns from its runs. Their times are made up, on a clock of the test's."""

import asyncio
import operator
import random
import types

import numpy as np
import pytest

from onnxserve.analysis.batch_layout import BatchLayout, Padding
from onnxserve.config.model_config import BatchingConfig
from onnxserve.core.element_types import INT64
from onnxserve.core.signature import InputSpec, OutputSpec, Signature
from onnxserve.core.value_types import TensorType
from onnxserve.runtime.pool import Pool
from onnxserve.scheduling.admission import Admission
from onnxserve.scheduling.batcher import Batcher
from onnxserve.scheduling.job import Deadline
from onnxserve.scheduling.scheduler import Scheduler

TOKENS = TensorType(INT64, ("batch", "length"))
GRAPH = Signature([InputSpec("x", TOKENS)], [OutputSpec("y", TOKENS)])
LAYOUT = BatchLayout({"x": ("length",)})
PADDED = LAYOUT._replace(padding=Padding({"x": 0}, None, {"y": (1,)}))
CROWD = 12


# Each gives a run's microseconds from its shape.
def gaining(rows, length):
    return 4000 + 20 * rows * length


def gaining_a_little(rows, length):
    return 600 + 400 * rows * length


def even(rows, length):
    return 500 * rows * length


def losing(rows, length):
    return 500 * rows * length * (1.5 if rows > 1 else 1)


def breaking_even(rows, length):
    return 500 * rows * length / (1.03 if rows > 1 else 1)


class Rig:
    """Its model gives -x. Lanes run as soon as a whole crowd of requests is waiting."""

    def __init__(self, monkeypatch, mode, layout):
        self.now_ns, self.noise, self.random = 1, 0, random.Random(0)
        self.run_us, self.shapes, self.verdicts = gaining, [], []
        monkeypatch.setattr("time.thread_time_ns", lambda: self.now_ns)
        memory = types.SimpleNamespace(run=operator.call, run_at_once=operator.call)
        call_soon = asyncio.get_running_loop().call_soon
        self.scheduler = Scheduler(
            *(Pool([self], 1, {}), Admission(100, 2**30, 1), memory),
            *(call_soon, call_soon, lambda: self.now_ns),
        )
        self.batcher = Batcher("m", BatchingConfig(mode), layout, GRAPH, self.scheduler)

    def run(self, inputs, output_names, control):
        self.shapes.append(inputs["x"].shape)
        slowness = self.random.lognormvariate(0, self.noise)
        self.now_ns += int(self.run_us(*inputs["x"].shape) * 1000 * slowness)
        return {"y": -inputs["x"]}

    async def probe(self, run_us):
        self.run_us = run_us
        await self.batcher.decide([{"x": np.full((1, 8), each)} for each in (1, 2)])
        self.verdicts = [str(self.batcher.verdict)]

    async def serve(self, run_us, crowd_count, lengths=(8,) * CROWD, as_group=False):
        """Gives the mean number of requests in a run."""
        self.run_us, self.shapes = run_us, []
        for _ in range(crowd_count):
            await self._serve_crowd(lengths, as_group)
            if str(self.batcher.verdict) != self.verdicts[-1]:
                self.verdicts.append(str(self.batcher.verdict))
        return crowd_count * len(lengths) / len(self.shapes)

    async def _serve_crowd(self, lengths, as_group):
        rows = [np.full((1, length), number) for number, length in enumerate(lengths)]
        deadline, answered = Deadline.after(self.now_ns, 10**6), []

        def on_done(jobs):
            for job in jobs:
                expected = np.concatenate([-rows[number] for number in job.members])
                answered.extend([np.array_equal(job.outcome.outputs["y"], expected)] * job.count)

        if as_group:
            stacks, members = {"x": np.stack(rows)}, range(len(rows))
            self.scheduler.add(members, {"x": rows[0]}, stacks, ["y"], 1, deadline, on_done)
        for number, row in () if as_group else enumerate(rows):
            self.scheduler.add([number], {"x": row}, None, ["y"], 1, deadline, on_done)
        while len(answered) < len(rows):
            await asyncio.sleep(0)
        assert all(answered)


@pytest.fixture
def play(monkeypatch):
    def run(scenario, probed_us, mode="auto", layout=LAYOUT):
        async def main():
            rig = Rig(monkeypatch, mode, layout)
            await rig.probe(probed_us)
            await scenario(rig)
            return rig.verdicts

        return asyncio.run(main())

    return run


ON, OFF = (
    "on: rows are independent",
    "off: rows are independent, but merged runs have proved no faster",
)
in_both_arrivals = pytest.mark.parametrize("as_group", [False, True], ids=["apart", "grouped"])


@in_both_arrivals
@pytest.mark.parametrize("probed_us", [gaining, even, losing])
def test_a_model_that_gains_is_merged_in_full_whatever_the_probe_saw(play, probed_us, as_group):
    async def scenario(rig):
        assert await rig.serve(gaining, 1, as_group=as_group) >= 2
        await rig.serve(gaining, 80, as_group=as_group)
        # Trials have become rare.
        assert await rig.serve(gaining, 100, as_group=as_group) > 0.95 * CROWD

    assert play(scenario, probed_us) == [ON]


@in_both_arrivals
@pytest.mark.parametrize("probed_us", [gaining, losing])
def test_a_model_that_loses_stops_merging_whatever_the_probe_saw(play, probed_us, as_group):
    async def scenario(rig):
        await rig.serve(losing, 80, as_group=as_group)
        assert await rig.serve(losing, 50, as_group=as_group) < 1.05

    assert play(scenario, probed_us) == [ON, OFF]


def test_merging_starts_again_when_it_begins_to_gain(play):
    async def scenario(rig):
        await rig.serve(losing, 15)
        await rig.serve(gaining, 250)
        assert await rig.serve(gaining, 20) > 0.9 * CROWD

    assert play(scenario, losing) == [ON, OFF, ON]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("run_us", "verdicts"), [(gaining_a_little, [ON]), (even, [ON, OFF])])
def test_noisy_timings_come_to_the_same_verdict(play, run_us, verdicts, seed):
    async def scenario(rig):
        rig.random, rig.noise = random.Random(seed), 0.1
        await rig.serve(run_us, 250)

    assert play(scenario, even) == verdicts


def test_a_model_that_just_breaks_even_does_not_flap(play):
    async def scenario(rig):
        rig.noise = 0.2
        await rig.serve(breaking_even, 800)

    assert len(play(scenario, even)) <= 3


def test_a_slow_moment_changes_nothing(play):
    async def scenario(rig):
        await rig.serve(gaining, 2)
        await rig.serve(lambda rows, length: 100 * losing(rows, length), 6)
        await rig.serve(gaining, 30)

    assert play(scenario, gaining) == [ON]


def test_each_size_of_request_has_a_verdict_of_its_own(play):
    def run_us(rows, length):
        return gaining(rows, length) if length < 100 else losing(rows, 8)

    async def scenario(rig):
        await rig.serve(run_us, 80, [8, 200] * 6)
        assert await rig.serve(run_us, 20, [200] * CROWD) < 1.1
        assert await rig.serve(run_us, 20, [8] * CROWD) > 0.9 * CROWD

    assert play(scenario, gaining) == [ON]


@pytest.mark.parametrize(("fixed_us", "is_tried"), [(10**5, True), (10**6, False)])
def test_requests_far_larger_than_the_probes_are_tried_unless_they_are_slow(
    play, fixed_us, is_tried
):
    async def scenario(rig):
        large = [1000] * CROWD
        assert await rig.serve(lambda *_: fixed_us, 1, large) == 1
        await rig.serve(lambda *_: fixed_us, 30, large)
        mean = await rig.serve(lambda *_: fixed_us, 20, large)
        assert mean > 0.8 * CROWD if is_tried else mean == 1

    play(scenario, even)


def test_runs_that_are_far_apart_are_not_compared(play):
    async def scenario(rig):
        for _ in range(100):
            await rig.serve(losing, 1, [8, 8])
            rig.now_ns += 60 * 10**9
            await rig.serve(losing, 1, [8])

    assert play(scenario, gaining) == [ON]


def test_safe_merges_whatever_fits_even_at_a_loss(play):
    async def scenario(rig):
        assert await rig.serve(losing, 80) == CROWD

    assert play(scenario, losing, "safe") == [ON]


@pytest.mark.parametrize("mode", ["auto", "safe"])
def test_how_much_padding_is_worth_it_is_learned(play, mode):
    async def scenario(rig):
        lengths = [8] * 6 + [14] * 6
        assert await rig.serve(gaining, 1, lengths) <= CROWD / 2
        await rig.serve(gaining, 60, lengths)
        assert await rig.serve(gaining, 20, lengths) > 0.9 * CROWD

    assert play(scenario, even, mode, PADDED) == ["on, padded: rows are independent"]


def test_safe_keeps_the_proof(monkeypatch):
    async def main():
        rig = Rig(monkeypatch, "safe", LAYOUT._replace(obstacle="a node mixes rows"))
        assert str(rig.batcher.verdict) == "off: a node mixes rows"
        rig = Rig(monkeypatch, "safe", LAYOUT)
        rig.run = lambda inputs, *_: {"y": inputs["x"] - inputs["x"].max()}
        await rig.probe(gaining)
        assert rig.verdicts == ["off: in a probe, output 'y' changes when rows are merged"]
        assert rig.scheduler.merging is None

    asyncio.run(main())
