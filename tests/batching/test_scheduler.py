"""The scheduler without sockets or threads: lanes run when the test says so."""

import asyncio
import operator
import types
from unittest import mock

import numpy as np
import pytest

from onnxserve.analysis.batch_layout import BatchLayout, Padding
from onnxserve.core.errors import DeadlineExceeded, InvalidInput, TooBusy
from onnxserve.runtime.pool import Pool
from onnxserve.scheduling.admission import Admission
from onnxserve.scheduling.brief_runs import BriefRuns
from onnxserve.scheduling.grouping import Cost, Merging
from onnxserve.scheduling.job import Deadline
from onnxserve.scheduling.merging import Merger
from onnxserve.scheduling.scheduler import Scheduler

LAYOUT = BatchLayout({"x": ("length",), "attention_mask": ("length",)}, ("rate",))
PADDING = Padding({"x": 0, "attention_mask": 0}, "attention_mask", {"y": (1,)}, max_length=50)


class Rig:
    """Its model gives -x, rejects 13, and drops a row that starts with 99."""

    def __init__(self, padding=None, cost=None, max_rows=64, max_bytes=2**20, max_delay_ns=0):
        self.shapes, self.lanes, self.mismatches, self.now_ns = [], [], [], 0
        self.during_run = lambda control: None
        memory = types.SimpleNamespace(run=operator.call, run_at_once=operator.call)
        admission = Admission(100, 2**30, 1)
        at_end_of_turn = asyncio.get_running_loop().call_soon
        with mock.patch("time.thread_time_ns", lambda: self.now_ns):
            self.scheduler = Scheduler(
                Pool([self], 1, {}),
                admission,
                memory,
                self.lanes.append,
                at_end_of_turn,
                lambda: self.now_ns,
            )
        self.scheduler.merging = Merging(
            Merger(LAYOUT, padding), cost, max_rows, max_bytes, max_delay_ns
        )
        self.scheduler.on_mismatch = self.mismatches.append

    def run(self, inputs, output_names, control):
        x = inputs["x"]
        self.shapes.append(x.shape)
        self.during_run(control)
        if (x == 13).any():
            raise InvalidInput("13 is refused")
        return dict.fromkeys(output_names, -x[x[:, 0] != 99])

    async def submit(self, x, outputs=("y",), rate=1, mask=None, timeout_s=60):
        x = np.array(x, np.int64)
        inputs = {
            "x": x,
            "attention_mask": np.array(mask or np.ones_like(x)),
            "rate": np.array(rate),
        }
        task = asyncio.create_task(self._run(inputs, outputs, timeout_s))
        await asyncio.sleep(0)
        return task

    async def _run(self, inputs, outputs, timeout_s):
        ended, deadline = asyncio.Future(), Deadline.after(self.now_ns, timeout_s)
        (job,) = self.scheduler.add(
            [None],
            inputs,
            None,
            outputs,
            len(inputs["x"]),
            deadline,
            lambda jobs: ended.set_result(jobs[0].outcome),
        )
        try:
            return await ended
        finally:
            self.scheduler.cancel(job)

    def drive_timers(self):
        """From now on a request times out by the rig's clock alone."""
        asyncio.get_running_loop().time = lambda: self.now_ns / 1e9

    def take(self, seconds):
        def pass_time(_):
            self.now_ns += int(seconds * 10**9)

        self.during_run = pass_time

    async def answers(self, *tasks):
        while self.lanes:
            self.lanes.pop()()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        return [
            type(each)
            if isinstance(each, BaseException)
            else next(iter(each.outputs.values())).tolist()
            for each in results
        ]


def scenario(test):
    return lambda: asyncio.run(test())


@scenario
async def test_what_waits_is_merged_and_each_gets_its_own_rows():
    rig = Rig()
    tasks = [await rig.submit(x) for x in ([[1]], [[2], [3]], [[4]])]
    assert await rig.answers(*tasks) == [[[-1]], [[-2], [-3]], [[-4]]]
    assert rig.shapes == [(4, 1)]
    assert {rows: runs.count for rows, runs in rig.scheduler.statistics.runs_by_rows.items()} == {
        4: 1
    }


@scenario
async def test_only_alike_requests_merge_and_the_oldest_always_runs_first():
    rig = Rig()
    tasks = [
        await rig.submit([[1, 1]]),
        await rig.submit([[2]]),
        await rig.submit([[3]], rate=2),
        await rig.submit([[4]], outputs=("z",)),
        await rig.submit([[5]], mask=[[1], [1]]),  # Its inputs disagree on its row count.
        await rig.submit([[6]]),
    ]
    assert await rig.answers(*tasks) == [[[-1, -1]], *([[-n]] for n in range(2, 7))]
    assert rig.shapes == [(1, 2), (2, 1), (1, 1), (1, 1), (1, 1)]


@scenario
async def test_batches_are_bounded_and_a_larger_request_runs_alone():
    for rig in (Rig(max_rows=2), Rig(max_bytes=50)):
        tasks = [await rig.submit([[1]] * rows) for rows in (5, 1, 1, 1)]
        await rig.answers(*tasks)
        assert rig.shapes == [(5, 1), (2, 1), (1, 1)]


@scenario
async def test_only_the_guilty_request_gets_the_error():
    rig = Rig()
    tasks = [await rig.submit([[n]]) for n in (1, 13, 2)]
    assert await rig.answers(*tasks) == [[[-1]], InvalidInput, [[-2]]]
    assert rig.scheduler.merging is not None


@scenario
async def test_a_wrong_row_count_turns_merging_off_and_reruns_the_members():
    rig = Rig()
    tasks = [await rig.submit([[n]]) for n in (1, 99, 2)]
    assert await rig.answers(*tasks) == [[[-1]], [], [[-2]]]
    assert rig.scheduler.merging is None
    assert "output 'y'" in rig.mismatches[0]


@pytest.mark.parametrize("leavers", [0, 1, 2])
def test_a_run_is_terminated_only_when_every_member_has_left(leavers):
    async def test():
        rig, loop, seen = Rig(), asyncio.get_running_loop(), []
        gone, *tasks = [await rig.submit([[n]]) for n in (1, 2, 3)]
        gone.cancel()
        await asyncio.wait([gone])

        async def leave():
            for task in tasks[:leavers]:
                task.cancel()
                await asyncio.wait([task])

        def during_run(control):
            asyncio.run_coroutine_threadsafe(leave(), loop).result()
            seen.append(control.options.terminate)

        rig.during_run = during_run
        await asyncio.to_thread(rig.lanes.pop())
        assert (rig.shapes, seen) == ([(2, 1)], [leavers == 2])
        assert (await rig.answers(*tasks))[leavers:] == [[[-2]], [[-3]]][leavers:]

    asyncio.run(test())


@scenario
async def test_a_backlog_spends_no_run_on_requests_whose_time_would_end_in_it():
    rig = Rig(max_rows=1)

    rig.take(10)
    for _ in range(8):
        await rig.answers(await rig.submit([[1]]))
    timeouts_s = (60, 70, 70, 90, 72)
    tasks = [await rig.submit([[n]], timeout_s=each) for n, each in enumerate(timeouts_s)]
    rig.now_ns += 55 * 10**9  # The machine has stalled.
    # The first found a free slot. The last is late too, but has nobody to make way for.
    assert await rig.answers(*tasks) == [[[0]], TooBusy, TooBusy, [[-3]], [[-4]]]


async def taught(seconds, x=((1,),)):
    rig = Rig(max_rows=1)
    rig.take(seconds)
    for _ in range(8):
        await rig.answers(await rig.submit(x))
    rig.take(0.001)
    return rig


async def refusals_of_a_burst(rig, x=((1,),)):
    rig.drive_timers()
    tasks = [await rig.submit(x, timeout_s=1) for _ in range(32)]
    return (await rig.answers(*tasks)).count(TooBusy)


@scenario
async def test_what_cannot_finish_is_refused_but_estimates_age():
    assert await refusals_of_a_burst(await taught(0.5)) == 31
    rig = await taught(0.5)
    rig.now_ns += 3 * 10**9
    assert await refusals_of_a_burst(rig) == 0


@scenario
async def test_large_requests_say_nothing_of_small_ones():
    assert await refusals_of_a_burst(await taught(0.5, [[1] * 1000])) == 0


@scenario
async def test_what_was_let_in_is_refused_once_it_is_known_to_be_hopeless():
    rig = Rig(max_rows=1)
    tasks = [await rig.submit([[1]], timeout_s=100) for _ in range(30)]
    loop, seen_waiting = asyncio.get_running_loop(), []

    def during_run(_):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.03), loop).result()  # A turn to deliver.
        seen_waiting.append(rig.scheduler.depth())
        rig.now_ns += 10 * 10**9

    rig.during_run = during_run
    await asyncio.to_thread(rig.lanes.pop())
    answers = await rig.answers(*tasks)
    assert answers[:10] == [[[-1]]] * 10 and answers[11:] == [TooBusy] * 19
    assert seen_waiting[4] < 10


@scenario
async def test_runs_that_time_out_teach_too():
    rig, loop = Rig(max_rows=1), asyncio.get_running_loop()
    rig.drive_timers()
    for _ in range(2):
        task = await rig.submit([[1]], timeout_s=0.2)

        def outlast(_, task=task):
            rig.now_ns += 10**9
            asyncio.run_coroutine_threadsafe(asyncio.wait([task]), loop).result()

        rig.during_run = outlast
        await asyncio.to_thread(rig.lanes.pop())
        assert await rig.answers(task) == [DeadlineExceeded]
    rig.take(0)
    assert await refusals_of_a_burst(rig) == 31


@scenario
async def test_near_lengths_are_padded_and_trimmed_and_far_ones_or_odd_masks_are_not():
    rig = Rig(PADDING, Cost(fixed_ns=20, element_ns=1))
    rows = [[1, 2], [1] * 40, [3], [4, 5, 6]]
    tasks = [await rig.submit([row]) for row in rows]
    tasks += [await rig.submit([[7, 8]], mask=[mask]) for mask in ([1, 0], [1, 2])]
    assert await rig.answers(*tasks) == [[[-n for n in row]] for row in [*rows, [7, 8], [7, 8]]]
    assert rig.shapes == [(3, 3), (1, 40), (2, 2)]

    rig.shapes.clear()
    await rig.answers(*[await rig.submit([[1] * length]) for length in (49, 50, 51)])
    assert rig.shapes == [(2, 50), (1, 51)]


@scenario
async def test_with_a_delay_a_lane_waits_until_the_batch_is_full_or_the_time_is_up():
    rig = Rig(max_rows=2, max_delay_ns=100 * 10**9)
    first = await rig.submit([[1]])
    lane = asyncio.create_task(asyncio.to_thread(rig.lanes.pop()))
    assert not (await asyncio.wait([lane], timeout=0.05))[0]
    second = await rig.submit([[2]])
    await lane
    late = await rig.submit([[3]])
    rig.now_ns += 100 * 10**9
    await rig.answers(first, second, late)
    assert rig.shapes == [(2, 1), (1, 1)]


@scenario
async def test_shapes_that_ran_briefly_run_on_the_loop_and_others_never_do():
    rig = Rig()
    rig.scheduler.brief_runs = BriefRuns(operator.call)
    first = await rig.submit([[1]])
    assert rig.lanes
    await rig.answers(first)
    rig.shapes.clear()
    tasks = await asyncio.gather(*(rig.submit([[n]]) for n in (2, 13, 3)))
    assert not rig.lanes
    assert await rig.answers(*tasks) == [[[-2]], InvalidInput, [[-3]]]
    assert rig.shapes[0] == (3, 1)

    rig.take(0.002)
    for _ in range(3):
        slow = await rig.submit([[1, 2]])
        assert rig.lanes
        await rig.answers(slow)

    rig.take(1)
    await rig.answers(await rig.submit([[1]]))  # Once brief, and now far from it.
    slow = await rig.submit([[1]])
    assert rig.lanes
    await rig.answers(slow)
