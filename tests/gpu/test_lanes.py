"""IO binding and steps on the CPU provider, and a GPU's lanes and errors against a mock."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

from onnxserve.analysis.made_up_inputs import made_up_inputs
from onnxserve.analysis.signature import read_signature
from onnxserve.config import model_config as configs
from onnxserve.config.model_config import Provider
from onnxserve.control import messages as control
from onnxserve.core.errors import (
    GpuFailed,
    GpuLost,
    InvalidInput,
    TooLarge,
    Unavailable,
)
from onnxserve.routes.v2_descriptions import model_config
from onnxserve.runtime.cuda_driver import open_gpu
from onnxserve.runtime.pool import PoolOpener
from onnxserve.runtime.session import RunControl
from onnxserve.runtime.staging import Room, Staging
from onnxserve.scheduling.grouping import Cost
from onnxserve.scheduling.job import Deadline
from onnxserve.scheduling.scheduler import Scheduler
from onnxserve.schemas.model_file import read_outline
from onnxserve.transports.statuses import refusal_for
from support import engines, mock_gpu, zoo
from support.mock_gpu import TEXTS
from support.reference import assert_same, run_directly

CUDA = Provider(mock_gpu.CUDA)
NEGATE = zoo.from_text("g (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
LOOK_UP = zoo.from_text(f"""g (int64[n] x) => (float[n] y)
    <float[100] table = {{{", ".join(map(str, range(100)))}}}> {{ y = Gather(table, x) }}""")
CONVOLVE = zoo.from_text("""g (float[n, 1, 4] x) => (float[n, 1, 3] y)
    <float[1, 1, 2] w = {1, 2}> { y = Conv(x, w) }""")


def config(provider=None, pool=None, warmup=True, **batching):
    session = (
        configs.SessionConfig((provider,)) if provider else configs.SessionConfig(io_binding=True)
    )
    return configs.ModelConfig(
        session=session,
        pool=pool or configs.PoolConfig(),
        batching=configs.BatchingConfig(**{"mode": "on"} | batching),
        warmup=warmup,
    )


@pytest.fixture
def machine(monkeypatch):
    yield mock_gpu.install(monkeypatch.setattr)
    open_gpu.cache_clear()


@pytest.fixture
def serving(tmp_path):
    @contextlib.asynccontextmanager
    async def serve(model, config):
        async with engines.serving(zoo.save(model, tmp_path / "m.onnx"), config) as engine:
            yield engine, engine.reconciler.loaded[1]

    return serve


async def answers(model, *requests):
    """The requests wait together. Each gives its outputs, or its error."""
    scheduler, ended = model.scheduler, [asyncio.Future() for _ in requests]
    await scheduler.wait_until_idle()
    scheduler._is_closing, start_thread, lanes = False, scheduler._start_thread, []
    scheduler._start_thread = lanes.append
    deadline = Deadline.after(scheduler._clock_ns(), 60)
    for inputs, own in zip(requests, ended, strict=True):
        model.add([None], inputs, None, (), deadline, lambda j, e=own: e.set_result(j[0].outcome))
    scheduler._start_thread = start_thread
    for lane in lanes:
        start_thread(lane)
    return [getattr(each, "outputs", each) for each in await asyncio.gather(*ended)]


def rows(*values, width=2):
    return {"x": np.float32([[each] * width for each in values])}


def on_loop(test):
    """For a test that is a coroutine, with its fixtures."""

    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    run.__wrapped__ = test
    return run


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_kind_of_model_answers_as_it_does_without_binding(name):
    source = zoo.MODELS[name].SerializeToString()
    outline = read_outline(source)
    pool = PoolOpener(1).open(source, outline, config(), lambda *_: None)
    (session,), (lane,) = pool.sessions, pool.lanes
    session.bind(signature := read_signature(outline, session.inferred_outputs()))
    asked = made_up_inputs(signature, {}, {}, 1000), signature.select_outputs(()), RunControl()

    def outcome(run, *more):
        try:
            return repr(run(*asked, *more))
        except InvalidInput as error:
            return str(error)

    assert outcome(lane.run, 0) == outcome(session.run)


@pytest.mark.parametrize("extra", ["", ", string[n, 2] text"])
@on_loop
async def test_an_output_that_is_an_input_outlasts_the_next_run(serving, extra):
    cast = "text = Cast<to = 8>(x)" if extra else ""
    model = zoo.from_text(f"""g (float[n, 2] x) => (float[n, 2] x, float[n, 2] y{extra}) {{
        y = Identity(x) {cast} }}""")
    async with serving(model, config()) as (_, served):
        earlier = [*await answers(served, rows(1), rows(2))]
        earlier += await answers(served, rows(3))
        await answers(served, rows(7), rows(8))
    for value, outputs in enumerate(earlier, 1):
        assert outputs["x"].tolist() == outputs["y"].tolist() == [[value, value]]


@on_loop
async def test_only_the_guilty_member_of_a_rounded_batch_fails_with_its_own_shape(serving):
    async with serving(LOOK_UP, config(steps=(8,))) as (_, model):
        assert model.info.session["batch_steps"] == [8]
        good, bad = await answers(model, {"x": np.int64([5, 6])}, {"x": np.int64([500])})
        (alone,) = await answers(model, {"x": np.int64([500])})
    assert good["y"].tolist() == [5, 6]
    for error in (bad, alone):
        assert type(error) is InvalidInput
        assert str(error).startswith("a Gather node rejected the request: indices element out of")
        assert str(error).endswith("(inputs: 'x' int64[1])")


@on_loop
async def test_requests_of_several_lengths_are_padded_in_the_buffer(serving, machine):
    model = zoo.from_text("""g (float[n, t] x, int64[n, t] attention_mask, float scale)
        => (float[n] y, float[n, t] z) <int64[1] last = {1}> {
        mask = Cast<to = 1>(attention_mask) kept = Mul(x, mask) z = Mul(kept, scale)
        y = ReduceSum<keepdims = 0>(kept, last) }""")
    requests = [
        rows(length, width=length)
        | {"attention_mask": np.ones((1, length), np.int64), "scale": np.array(2, np.float32)}
        for length in (5, 2, 3)
    ]
    async with serving(model, config(CUDA, configs.PoolConfig(concurrency=1), steps=(4,))) as (
        _,
        served,
    ):
        served.scheduler.merging = served.scheduler.merging._replace(cost=None, learned=None)
        for inputs, outputs in zip(requests, await answers(served, *requests), strict=True):
            assert_same(outputs, run_directly(model, inputs))
    assert machine.sessions[0].shapes[-1] == (4, 5)


@pytest.mark.parametrize(
    ("count", "limits", "run_rows"),
    [
        (1, {}, [1]),
        (1, {"steps": (4,)}, [4]),
        (3, {}, [4]),
        (11, {"max_rows": 6}, [6, 6]),
        (7, {"max_bytes": 7 * 8}, [4, 4]),  # Eight rows would be over the limit.
        (3, {"steps": ()}, [3]),
    ],
)
@on_loop
async def test_batches_are_rounded_and_the_filler_is_not_counted(
    serving, machine, count, limits, run_rows
):
    async with serving(NEGATE, config(CUDA, configs.PoolConfig(concurrency=1), **limits)) as (
        _,
        model,
    ):
        model.scheduler.merging = model.scheduler.merging._replace(cost=None)
        machine.sessions[0].shapes.clear()
        outputs = await answers(model, *map(rows, range(count)))
        runs = model.scheduler.statistics.runs_by_rows.values()
    assert [each["y"].tolist() for each in outputs] == [[[-n, -n]] for n in range(count)]
    assert [shape[0] for shape in machine.sessions[0].shapes] == run_rows
    assert sum(each.rows for each in runs) == count
    assert not machine.memory


@on_loop
async def test_filler_that_costs_more_than_a_run_is_not_added(serving, machine):
    async with serving(NEGATE, config(CUDA, configs.PoolConfig(concurrency=1))) as (_, model):
        model.scheduler.merging = model.scheduler.merging._replace(cost=Cost(100, 25))
        machine.sessions[0].shapes.clear()
        await answers(model, *map(rows, range(11)))
    assert machine.sessions[0].shapes == [(8, 2), (4, 2)]


@on_loop
async def test_a_model_whose_rows_mix_gets_no_filler(serving, machine):
    model = zoo.from_text("g (float[n, 2] x) => (float[n, 2] y) { y = Softmax<axis = 0>(x) }")
    async with serving(model, config(CUDA)) as (_, served):
        (outputs,) = await answers(served, rows(1, 2, 3))
    assert_same(outputs, run_directly(model, rows(1, 2, 3)))


@on_loop
async def test_a_convolution_meets_one_shape_in_each_session(serving, machine):
    async with serving(CONVOLVE, config(CUDA, max_rows=4)) as (_, model):
        own = machine.sessions[-3:]
        assert all(session.shapes for session in own)  # Before any request.
        assert len(machine.pinned) == 2  # Each lane has its buffer.
        for count in (3, 1, 2):
            inputs = {"x": np.ones((count, 1, 4), np.float32)}
            assert_same((await answers(model, inputs))[0], run_directly(CONVOLVE, inputs))
    assert [set(session.shapes) for session in own] == [{(n, 1, 4)} for n in (4, 2, 1)]
    assert own[0].cuda == {"device_id": "0", "cudnn_conv_algo_search": "HEURISTIC"}


@on_loop
async def test_a_limit_on_gpu_memory_is_not_multiplied_by_the_steps(serving, machine):
    limited = Provider(CUDA.name, {"gpu_mem_limit": "1000000000"})
    async with serving(CONVOLVE, config(limited, max_rows=4)) as (_, model):
        assert model.info.session["batch_steps"] == [1, 2, 4]
    assert len(machine.sessions) == 2  # The other only tried cuDNN.


@pytest.mark.parametrize(("error", "steps"), [(Unavailable, [1, 2, 4]), (TooLarge, [1, 2])])
@on_loop
async def test_a_step_is_left_out_if_it_fails_but_not_if_the_queue_is_full(
    serving, monkeypatch, error, steps
):
    run_own = Scheduler.run_own

    async def refuse_four(self, inputs, output_names, timeout_s, rows=0):
        if rows == 4:
            raise error("no room")
        return await run_own(self, inputs, output_names, timeout_s, rows)

    monkeypatch.setattr(Scheduler, "run_own", refuse_four)
    async with serving(NEGATE, config(steps=(1, 2, 4))) as (_, model):
        assert model.info.session["batch_steps"] == steps


def test_a_buffer_that_cannot_grow_is_kept_and_the_driver_is_left_alone_for_a_time(
    machine, monkeypatch, caplog
):
    staging = Staging(open_gpu(0), 2**20)
    small, large = ({"x": Room((size,), np.dtype(np.uint8))} for size in (8, 2**20))
    assert staging.lay_out(small)
    machine.is_full = True
    assert not staging.lay_out(large)
    assert "no pinned buffer of 1048576 bytes" in caplog.text
    assert staging.lay_out(small)
    machine.is_full = False
    assert not staging.lay_out(large)
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert staging.lay_out(large)
    assert [len(each) for each in machine.memory.values()] == [2**20, 2**20]


@on_loop
async def test_a_request_is_answered_when_the_gpu_has_no_room_for_a_buffer(serving, machine):
    machine.is_full = True
    async with serving(NEGATE, config(CUDA)) as (_, model):
        outputs = await answers(model, rows(1), rows(2))
        assert not machine.memory
    assert [each["y"].tolist() for each in outputs] == [[[-1, -1]], [[-2, -2]]]


@pytest.mark.parametrize(
    ("provider", "pool", "sessions", "groups"),
    [
        (CUDA, {}, "012", {2: [0, 1, 2]}),
        (CUDA, {"sessions": 4}, "0012", {4: [0], 2: [1, 2]}),
        (CUDA, {"concurrency": 4}, "012", {2: [0], 1: [1, 2]}),
        (CUDA, {"runs_on_every_gpu": 1}, "012", {1: [0, 1, 2]}),
        (CUDA, {"device_ids": (2,), "runs_by_gpu": {2: 3}}, "2", {3: [2]}),
        (Provider(CUDA.name, {"device_id": "1"}), {}, "1", {2: [1]}),
    ],
)
@on_loop
async def test_sessions_and_lanes_are_spread_over_the_gpus(
    serving, machine, provider, pool, sessions, groups
):
    machine.gpu_count = 3
    async with serving(NEGATE, config(provider, configs.PoolConfig(**pool), max_rows=2)) as (
        engine,
        _,
    ):
        described = (await model_config(engine.service, "only", ""))["instance_group"]
    assert "".join(each.cuda["device_id"] for each in machine.sessions) == sessions
    assert {each["count"]: each["gpus"] for each in described} == groups


@pytest.mark.parametrize(
    ("failure", "options", "kind", "words"),
    [
        ("arena", {}, TooLarge, "node 'c' (Conv) needs more memory than the GPU has free"),
        ("malloc", {}, TooLarge, "the GPU has free"),
        ("cublas memory", {}, TooLarge, "the GPU has free"),
        ("limit", {"gpu_mem_limit": "4096"}, TooLarge, "than gpu_mem_limit allows"),
        ("limit", {}, TooLarge, "--max-run-memory"),
        ("no cudnn", {}, GpuFailed, "needs cuDNN"),
        ("no kernel", {}, GpuFailed, "no kernels for this GPU"),
        # The driver says that the GPU is sound, so these are internal errors and no more.
        *((each, {}, None, "") for each in ("illegal access", "cublas", "no plan", "tensorrt")),
    ],
)
@pytest.mark.parametrize("max_bytes", [1, 1024], ids=["unbound", "bound"])
@on_loop
async def test_a_gpus_error_is_not_the_callers(
    serving, machine, failure, options, kind, words, max_bytes, monkeypatch
):
    monkeypatch.setattr("onnxserve.runtime.memory._REPLY_PAUSE_S", 0)
    own = config(Provider(CUDA.name, options), warmup=False, max_bytes=max_bytes)
    async with serving(NEGATE, own) as (_, model):
        machine.failure = TEXTS[failure]
        (error,) = await answers(model, rows(1))
        machine.failure = None
        assert (await answers(model, rows(1)))[0]["y"].tolist() == [[-1, -1]]
    refusal = refusal_for(error, "id")
    assert refusal.http_status == (413 if kind is TooLarge else 500)
    assert (words or "internal error") in refusal.message
    assert "private" not in refusal.message


@pytest.mark.parametrize(("model", "warmup"), [(CONVOLVE, False), (NEGATE, True)])
@on_loop
async def test_a_missing_cudnn_fails_the_load(serving, machine, model, warmup):
    machine.failure = TEXTS["no cudnn"]
    with pytest.raises(AssertionError, match=r"NotLoaded.*needs cuDNN.*\[cuda,cudnn\]"):
        async with serving(model, config(CUDA, warmup=warmup)):
            pass


@on_loop
async def test_a_cuda_graph_fails_the_load(serving, machine):
    with pytest.raises(AssertionError, match=r"NotLoaded.*enable_cuda_graph cannot be served"):
        async with serving(NEGATE, config(Provider(CUDA.name, {"enable_cuda_graph": "1"}))):
            pass


@on_loop
async def test_a_worker_runs_nothing_more_on_a_lost_gpu(serving, machine):
    own = config(CUDA, configs.PoolConfig(concurrency=1), max_rows=2)
    async with serving(NEGATE, own) as (engine, model):
        machine.sessions[0].shapes.clear()
        errors = await answers(model, rows(mock_gpu.FATAL), rows(1), rows(2))
        assert control.MustRestart(1, control.GPU_LOST) in engine._owner.report.__self__
    assert list(map(type, errors)) == [GpuLost, GpuLost, Unavailable]
    assert "an illegal memory access" in str(errors[0])
    assert machine.sessions[0].shapes == [(2, 2)]
