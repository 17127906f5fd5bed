"""Lists of texts that come faster than their model can answer them."""

import asyncio
import types

import numpy as np
import pytest

from onnxserve.codecs.openai.codec import EmbeddingsCodec
from onnxserve.config.model_config import BatchingConfig, ModelConfig, QueueConfig
from onnxserve.config.task_files import COPIED_TASK_FOLDER
from onnxserve.core.errors import Unavailable
from onnxserve.scheduling import long_work
from onnxserve.scheduling.job import Deadline
from support.engines import Call, serving
from support.text_models import TABLE, ids_of, put_text_model, unit

CODEC = EmbeddingsCodec(max_values=10**6)
# Each text is a run of its own, so a list has far more runs than the queue has places.
CONFIG = ModelConfig(batching=BatchingConfig("off"), queue=QueueConfig(max_requests=2))
LONG = ["a b c", "d", "b a"] * 70


def ends_in_order(folder, lists, leaving=()):
    """Each list's place and its vectors or error. Those at `leaving` hang up while they wait."""
    put_text_model(folder / COPIED_TASK_FOLDER)
    path = (folder / COPIED_TASK_FOLDER / "onnx/model.onnx").rename(folder / "model.onnx")
    ends = {}

    async def ask():
        # So long that no slow first run makes the lists behind it seem hopeless.
        async with serving(path, CONFIG, request_timeout_s=10**6) as engine:
            calls = [Call(engine, CODEC, {"input": texts}) for texts in lists]
            for place, call in enumerate(calls):
                call.ended.add_done_callback(lambda end, at=place: ends.update({at: end.result()}))
            while leaving and not any(engine.changed_statistics().queue_depths.values()):
                await asyncio.sleep(0)
            for place in leaving:
                calls[place].abandon()
            await asyncio.wait([c.ended for at, c in enumerate(calls) if at not in leaving])

    asyncio.run(ask())
    for place, end in ends.items():
        if not isinstance(end, Exception):
            expected = [unit(TABLE[ids_of(text)].mean(axis=0)) for text in lists[place]]
            np.testing.assert_allclose([e["embedding"] for e in end["data"]], expected, atol=1e-6)
    return ends


def test_lists_are_refused_at_once_or_answered_whole_and_oldest_first(tmp_path):
    # The older ones are longer, and would end later if all advanced together.
    ends = ends_in_order(tmp_path, [LONG * 2, LONG + LONG[:99], LONG, LONG, LONG])
    assert list(ends) == [3, 4, 0, 1, 2]
    assert [type(each) for each in ends.values()] == [Unavailable] * 2 + [dict] * 3
    assert "queue.max_requests" in str(ends[3])


def test_a_short_request_passes_a_full_line_of_lists(tmp_path):
    ends = ends_in_order(tmp_path, [LONG, LONG, LONG, ["c a"]])
    assert list(ends) == [3, 0, 1, 2]
    assert {type(each) for each in ends.values()} == {dict}


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_caller_who_hangs_up_gives_its_turn_to_the_next(tmp_path, leaving):
    ends = ends_in_order(tmp_path, [LONG] * 3, [leaving])
    assert [(at, type(end)) for at, end in ends.items()] == [(1 - leaving, dict), (2, dict)]


def test_lists_are_refused_as_soon_as_progress_shows_that_they_would_be_late(monkeypatch):
    clock = types.SimpleNamespace(monotonic_ns=lambda: 0)
    monkeypatch.setattr(long_work, "time", clock)
    lines, size = long_work.LongWork(max_waiting=100), 2 * long_work.SHORT_SIZE

    async def take_turn(timeout_s):
        async with lines.turn(size, Deadline.after(0, timeout_s)):
            pass

    async def overload():
        async with asyncio.timeout(60), lines.turn(size, Deadline.after(0, 60)) as report:
            late, patient = (asyncio.create_task(take_turn(each)) for each in (20, 60))
            await asyncio.sleep(0)
            assert lines.depth() == 2
            clock.monotonic_ns = lambda: 5 * 10**9
            report(0.5)  # So a list takes ten seconds.
            with pytest.raises(Unavailable, match="within 20 seconds"):
                await late
            with pytest.raises(Unavailable, match="within 30 seconds"):
                await take_turn(30)
            assert lines.depth() == 1
        await patient

    asyncio.run(overload())
