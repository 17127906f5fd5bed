"""`Engine.predict`, against onnxruntime called directly."""

import asyncio
import contextlib
import gc
import itertools
import weakref

import httpx
import numpy as np
import pandas as pd
import pytest

import onnxserve
from onnxserve import DeadlineExceeded, InvalidInput, ModelFailed, ModelNotFound, TooLarge
from support import zoo
from support.colour_models import picture
from support.reference import run_directly
from support.server import wait_until
from support.traffic import WIDTH

ROW = np.float32([[1, 2, 3]])


def predict(engine, *arguments, **options):
    return asyncio.run(engine.predict(*arguments, **options))


def together(engine, model, all_inputs):
    async def call():
        calls = (engine.predict(model, each) for each in all_inputs)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(call())


def statistics(engine, model):
    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(engine.asgi_app())) as client:
            return await client.get(f"http://localhost/v2/models/{model}/stats")

    return asyncio.run(get()).json()["model_stats"][0]


@pytest.mark.parametrize("rows", [0, 1, 3, 1000])
def test_an_answer_is_the_runtimes(engine, rows):
    x = np.random.default_rng(0).standard_normal((rows, 512), np.float32)
    expected = run_directly(zoo.matmul(512), {"x": x})["y"]
    for form in (
        x,
        np.asfortranarray(x),
        x.astype(">f4"),
        *([x.tolist(), list(x)] if rows else ()),
    ):
        y = predict(engine, "wide", {"x": form})["y"]
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("as_given", [np.float32, list])
def test_calls_share_runs_and_nothing_else(engine, as_given):
    before = statistics(engine, "arithmetic")["execution_count"]
    calls = [{"a": as_given([[at, 0, 1]]), "b": ROW} for at in range(64)]
    calls[9] = {"a": as_given([[1, 2]]), "b": ROW}
    answers = together(engine, "arithmetic", calls)
    assert "has shape [1, 2]" in str(answers.pop(9))
    assert [each["sum"][0, 0] for each in answers] == [at + 1 for at in range(64) if at != 9]
    assert statistics(engine, "arithmetic")["execution_count"] - before < 16
    for array in itertools.chain.from_iterable(each.values() for each in answers):
        assert array.flags.owndata and array.flags.writeable


def test_a_failed_call_frees_its_inputs_without_the_collector(engine):
    async def fail(x):
        with contextlib.suppress(InvalidInput):
            await engine.predict("wide", {"x": x})
            pytest.fail("the row is too narrow")
        return weakref.ref(x)

    gc.disable()
    try:
        sent = asyncio.run(fail(ROW.copy()))
        wait_until(lambda: sent() is None, timeout_s=30)
    finally:
        gc.enable()


def test_rows_that_would_mix_are_not_merged(engine):
    answers = together(engine, "column_sums", [{"x": ROW * at} for at in range(8)])
    assert [each["sums"][0] for each in answers] == list(range(8))


def test_one_number_out_of_range_fails_only_its_own_call(engine):
    answers = together(engine, "echo_int8", [{"x": [each]} for each in (1, 300, -3)])
    assert [answers[0]["x"].tolist(), answers[2]["x"].tolist()] == [[1], [-3]]
    assert type(answers[1]) is InvalidInput


def test_an_input_may_be_used_again_while_its_call_waits(engine):
    async def call():
        x = np.ones(100_000, np.float32)
        waiting = asyncio.create_task(engine.predict("echo_float", {"x": x}))
        await asyncio.sleep(0)
        x[:] = 2
        echoed = (await waiting)["x"]
        assert (echoed == 1).all() and (x == 2).all()

    asyncio.run(call())


@pytest.mark.parametrize(
    ("model", "inputs", "output", "expected"),
    [
        ("scalar", {"x": 2}, "y", -2),
        ("echo_string", {"x": ["a\0", "é"]}, "x", ["a\0", "é"]),
        ("echo_string", {"x": np.array([["ab"]])}, "x", [["ab"]]),
        ("echo_bool", {"x": [True]}, "x", [True]),
        ("sequence", {"items": [ROW[0], ROW[0, :1]], "last": [1]}, "length", 2),
        ("sequence", {"items": [[1], [2, 3], []], "last": [1]}, "length", 3),
        ("sequence", {"items": [[1], [2]], "last": [1]}, "length", 2),
        ("optional", {"x": None}, "present", False),
        ("vectorizer", {"features": {"b": 2, "c": np.float32(1)}}, "y", [[0, 2, 1]]),
        ("zipmap", {"x": ROW}, "scores", ROW.tolist()),
        ("twice", {"x": ROW}, "y", [[4, 8, 12]]),
        ("code", {"x": ROW}, "y", [[3, 5, 7]]),
        ("means", {"pixels": [picture("red"), picture("blue")]}, "logits", [[1, 0, 0], [0, 0, 1]]),
    ],
)
def test_every_kind_of_value_and_model(engine, model, inputs, output, expected):
    for answer in together(engine, model, [inputs] * 3):
        assert answer[output].tolist() == expected


@pytest.mark.parametrize(
    ("model", "inputs", "options", "kind", "words"),
    [
        ("double", {"x": np.ones((1, 3))}, {}, InvalidInput, "float64; expected float32"),
        ("double", {"x": [ROW[0], np.ones(3, np.int8)]}, {}, InvalidInput, "int8; expected"),
        ("double", {"x": [[1, 2, 3], [1]]}, {}, InvalidInput, "ragged"),
        ("double", {"x": [[1, None, 3]]}, {}, InvalidInput, "NoneType"),
        ("double", {"x": [[1e300, 0, 0]]}, {}, InvalidInput, "outside float32"),
        ("double", {"x": np.ma.masked_equal(ROW, 1)}, {}, InvalidInput, "masked"),
        ("double", {"x": {"a": 1}}, {}, InvalidInput, "is a map"),
        ("named", {"x": pd.DataFrame(ROW, columns=[*"cba"])}, {}, InvalidInput, "model's order"),
        ("named", {"a": [1], "b": [2], "c": [3]}, {}, InvalidInput, "a column of input 'x'"),
        ("double", {"z": ROW}, {}, InvalidInput, "unknown input 'z'"),
        ("double", {}, {}, InvalidInput, "is missing"),
        ("double", ROW, {}, InvalidInput, "expected a dict"),
        ("echo_int8", {"x": [1.5]}, {}, InvalidInput, "expected int8"),
        ("echo_string", {"x": [1, "a"]}, {}, InvalidInput, "int and str"),
        ("vectorizer", {"features": {1: 2}}, {}, InvalidInput, "key of another type"),
        ("double", {"x": ROW}, {"outputs": ["z"]}, InvalidInput, "unknown output 'z'"),
        ("double", {"x": ROW}, {"version": 1, "label": "a"}, InvalidInput, "not both"),
        ("double", {"x": ROW}, {"version": "old"}, InvalidInput, "is it a label"),
        ("double", {"x": ROW}, {"label": "1"}, InvalidInput, "cannot be a label"),
        ("double", {"x": ROW}, {"sequence_id": 1}, InvalidInput, "keeps no state"),
        ("double", {"x": ROW}, {"sequence_end": True}, InvalidInput, "need a sequence_id"),
        ("double", {"x": ROW}, {"version": 7}, ModelNotFound, "7"),
        ("double", {"x": ROW}, {"label": "none"}, ModelNotFound, "none"),
        ("absent", {"x": ROW}, {}, ModelNotFound, "absent"),
        ("double", {"x": ROW.repeat(2**19, 0)}, {}, TooLarge, "(max_request_bytes)"),
        ("filled", {"shape": [2**26 + 1]}, {}, TooLarge, "(max_reply_bytes)"),
        ("loop", zoo.ENDLESS, {"timeout": 0.05}, DeadlineExceeded, "0.05 seconds"),
        ("double", {"x": ROW}, {"timeout": 0}, DeadlineExceeded, "no time"),
        ("code", {"x": -ROW}, {}, ModelFailed, "ValueError"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_failure_is_a_public_error_that_names_its_cause(
    engine, model, inputs, options, kind, words
):
    with pytest.raises(onnxserve.ServeError) as raised:
        predict(engine, model, inputs, **options)
    assert raised.type is kind and words in str(raised.value)


def test_versions_labels_and_outputs(engine):
    x = {"x": np.full((1, WIDTH), 1 / WIDTH, np.float32)}
    for options, version in [({}, 2), ({"version": 3}, 3), ({"label": "old"}, 1)]:
        answer = predict(engine, "released", x, **options)
        assert (answer.version, answer["y"][0, 0]) == (version, pytest.approx(version))
    for outputs in ("product", ["product"]):
        assert list(predict(engine, "arithmetic", {"a": ROW, "b": ROW}, outputs=outputs)) == [
            "product"
        ]


def test_a_sequence_keeps_its_state_and_its_order(engine):
    async def steps():
        calls = [
            engine.predict("total", {"x": [[at]]}, sequence_id=7, sequence_start=at == 1)
            for at in range(1, 6)
        ]
        return [each["y"].item() for each in await asyncio.gather(*calls)]

    assert asyncio.run(steps()) == [1, 3, 6, 10, 15]


def test_cancelling_stops_the_run(engine):
    async def call():
        for _ in range(8):  # More than it has threads.
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.predict("loop", zoo.ENDLESS), 0.02)
        return await engine.predict("loop", {"steps": [3]}, timeout=20)

    assert asyncio.run(call())["total"].tolist() == [3]


def test_metadata(engine):
    iris = asyncio.run(engine.metadata("iris"))
    given = iris.inputs["measurements"]
    assert (given.type, given.dtype, given.shape) == ("float32[batch, 4]", np.float32, ("batch", 4))
    assert iris.outputs["probabilities"].labels == ("setosa", "versicolor", "virginica")
    assert iris.merges_requests and not iris.has_state
    assert asyncio.run(engine.metadata("released", label="new")).version == 3
    assert asyncio.run(engine.metadata("moods")).task == "text-classification"
    assert {"iris", "twice", "total"} < set(asyncio.run(engine.models()))
    with pytest.raises(ModelNotFound):
        asyncio.run(engine.metadata("absent"))
