"""Instances of unequal length: each is answered as if it had been sent alone."""

import asyncio
import json
import re

import numpy as np
import pytest
from onnx import numpy_helper

from onnxserve.codecs.plain_json.codec import PlainCodec
from onnxserve.config.model_config import BatchingConfig, ModelConfig, QueueConfig
from onnxserve.core.errors import DeadlineExceeded, InvalidInput, TooBusy, TooLarge
from support import zoo
from support.engines import Call, serving
from support.folders import NO_POLL, write
from support.reference import open_session
from support.refusals import checked, refused
from support.server import ROOT, Server


def with_table(text):
    model = zoo.from_text(text)
    table = np.random.default_rng(0).standard_normal((100, 4), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return model


RANKER = with_table("""g (int64[batch, length] history, int64[batch] item)
        => (float[batch, 4] score, float[batch, length, 4] steps) {
    steps = Gather(table, history)
    one = Constant<value_ints = [1]>()
    mean = ReduceMean<keepdims = 0>(steps, one)
    own = Gather(table, item)
    score = Mul(mean, own)
}""")
MASKED = with_table("""g (int64[batch, length] ids, int64[batch, length] attention_mask)
        => (float[batch, length, 4] tokens, float[batch, 4] pooled) {
    one = Constant<value_ints = [1]>()
    two = Constant<value_ints = [2]>()
    tokens = Gather(table, ids)
    mask = Cast<to = 1>(attention_mask)
    weights = Unsqueeze(mask, two)
    kept = Mul(tokens, weights)
    pooled = ReduceSum<keepdims = 0>(kept, one)
}""")
SERIES = zoo.from_text("""g (float[n, length] x) => (float[n] total, float[n, length] negated) {
    one = Constant<value_ints = [1]>()
    total = ReduceSum<keepdims = 0>(x, one)
    negated = Neg(x)
}""")
MIXING = zoo.from_text("g (float[n, t] x) => (float[n, t] y) { y = Softmax<axis = 0>(x) }")
SCORES = zoo.from_text("""g (float[n, t, 2] series, float[n, 2] facts)
        => (seq(map(int64, float)) scores, int64[n] best) {
    one = Constant<value_ints = [1]>()
    total = ReduceSum<keepdims = 0>(series, one)
    both = Add(total, facts)
    scores = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(both)
    best = ArgMax<axis = 1, keepdims = 0>(total)
}""")
WORDS = zoo.from_text("g (string[n, t] x) => (string[n, t] y) { y = Identity(x) }")
ONE_ROW = zoo.from_text("g (float[1, t] x) => (float[1, t] y) { y = Neg(x) }")
TIME_FIRST = zoo.from_text("g (float[t, batch] x) => (float[t, batch] y) { y = Neg(x) }")
SUMS = zoo.from_text("""g (float[n, t] x) => (float sum, float[n, t] y) {
    sum = ReduceSum<keepdims = 0>(x)
    y = Neg(x)
}""")
MODELS = {
    "ranker": (RANKER, ""),
    "masked": (MASKED, "batching: safe\ndefaults: {attention_mask: 1}"),
    "series": (SERIES, "batching: off"),
    "mixing": (MIXING, ""),
    "scores": (SCORES, "features: {facts: [age, size]}\ndefaults: {size: 10}"),
    "words": (WORDS, ""),
    "one_row": (ONE_ROW, ""),
    "time_first": (TIME_FIRST, ""),
    "sums": (SUMS, ""),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each model under its name, and the first two in a model process as well."""
    models = tmp_path_factory.mktemp("unequal")
    for index, (name, (model, config)) in enumerate(MODELS.items()):
        for suffix, placement in [("", "worker"), ("_apart", "process")][: 2 if index < 2 else 1]:
            zoo.save(model, models / f"{name}{suffix}.onnx")
            write(models / f"{name}{suffix}.yaml", f"placement: {placement}\n{config}")
    with Server(models, NO_POLL, "--default-model=ranker") as server:
        yield server
        assert server.errors() == ""


in_both_placements = pytest.mark.parametrize("suffix", ["", "_apart"], ids=["worker", "process"])


def predict(server, model, instances, **members):
    body = json.dumps({"instances": instances} | members)
    reply = checked(server.http.post(f"/v1/models/{model}:predict", content=body))
    return reply.json()["predictions"]


def run_count(server, model):
    return server.http.get(f"/v2/models/{model}/stats").json()["model_stats"][0]["execution_count"]


def assert_lone_answers(model, rows, predictions, dtype, tolerance=1e-5):
    session = open_session(model)
    names = [each.name for each in session.get_outputs()]
    for row, prediction in zip(rows, predictions, strict=True):
        expected = session.run(None, {name: np.array([own], dtype) for name, own in row.items()})
        for name, (own,) in zip(names, expected, strict=True):
            assert np.shape(prediction[name]) == own.shape
            np.testing.assert_allclose(np.float32(prediction[name]), own, 0, tolerance)


def histories(count, longest=6):
    random = np.random.default_rng(0)
    lengths = random.integers(1, longest + 1, count)
    return [{"history": random.integers(0, 100, n).tolist(), "item": int(n)} for n in lengths]


@in_both_placements
def test_rows_of_one_length_share_runs_and_each_gets_its_own_answer(served, suffix):
    rows, runs_before = histories(600), run_count(served, f"ranker{suffix}")
    assert_lone_answers(RANKER, rows, predict(served, f"ranker{suffix}", rows), np.int64)
    assert run_count(served, f"ranker{suffix}") - runs_before < len(rows) / 2


@in_both_placements
def test_rows_are_padded_where_that_is_safe_and_take_defaults_of_their_own_length(served, suffix):
    ids = [[length] * length for length in range(99, 83, -1)]
    rows = [{"ids": each, "attention_mask": [1] * len(each)} for each in ids]
    rows[1]["attention_mask"][0] = 0
    sent = [{"ids": ids[0]}, rows[1], {"ids": ids[2], "attention_mask": None}, *rows[3:]]
    for _ in range(6):  # The first few of a shape are timed one by one.
        runs_before = run_count(served, f"masked{suffix}")
        predictions = predict(served, f"masked{suffix}", sent)
        assert_lone_answers(MASKED, rows, predictions, np.int64, 1e-3)
    assert run_count(served, f"masked{suffix}") - runs_before < len(rows)


@in_both_placements
def test_the_row_that_the_graph_rejects_is_named(served, suffix):
    rows = histories(200)
    rows[137]["item"] = 100
    with refused(400, "instances[137]: ", "out of data bounds"):
        predict(served, f"ranker{suffix}", rows)


def test_with_batching_off_each_row_has_its_own_run_and_bits(served):
    random, runs_before = np.random.default_rng(0), run_count(served, "series")
    rows = [random.standard_normal(n, np.float32).tolist() for n in [33, 0, 35] * 20]
    predictions = predict(served, "series", rows)
    assert_lone_answers(SERIES, [{"x": each} for each in rows], predictions, np.float32, 0)
    assert run_count(served, "series") - runs_before == len(rows)


def test_rows_never_meet_in_a_model_that_would_mix_them(served):
    assert predict(served, "mixing", [[1, 2], [3], [4, 5]]) == [[1, 1], [1], [1, 1]]


def test_a_body_that_is_parsed_in_pieces_with_large_outputs(served):
    rows = [[number % 7] * length for number, length in enumerate([200_000, 3, *[500, 9] * 600])]
    negated = predict(served, "series", rows, output_filter=["negated"])
    assert negated == [[-each for each in row] for row in rows]


def test_features_defaults_nulls_and_maps_of_scores(served):
    rows = [
        {"series": [[1, 2], [3, 4]], "age": 1, "size": 2},
        {"series": [[5, 0]], "age": 1},
        {"series": [[0, 5]], "age": 2, "size": None},
    ]
    assert predict(served, "scores", rows) == [
        {"scores": {"7": 5, "9": 8}, "best": 1},
        {"scores": {"7": 6, "9": 10}, "best": 0},
        {"scores": {"7": 2, "9": 15}, "best": 1},
    ]
    rows += [rows[1] | {"age": None}]
    with refused(400, "instances[3]: feature 'age' (input 'facts' at [3][0]) is null"):
        predict(served, "scores", rows, output_filter=["best"])


def test_a_null_answers_only_for_its_own_row(served):
    assert predict(served, "series", [[1], ["NaN", 2]], output_filter=["total"]) == [1, "NaN"]
    with refused(400, "instances[2]: input 'x' at [2][1] is null", "comes out as NaN"):
        predict(served, "series", [[1], ["NaN", 2], [3, None], [4, 5]])


def test_texts(served):
    rows = [["a", "b,]"], [{"b64": "w6k="}], [], ["c", "%b"]]
    assert predict(served, "words", rows) == [rows[0], ["é"], *rows[2:]]


@pytest.mark.parametrize(
    ("model", "instances", "start"),
    [
        (
            "series",
            [[1], [2, 3], [4, "a at [0]"]],
            "instances[2]: input 'x' at [2][1] is the text 'a at [0]'",
        ),
        ("series", [[1], [2, 3], 4], "instances[2]: input 'x' has shape [1]; expected [n, length]"),
        ("series", [[1], {"x": [2]}], "instances[1] is an object, and the first is not"),
        ("series", [[1], [2, 3], None], "instances[2]: input 'x' has shape [1]"),
        ("ranker", [{"history": [1]}, {"history": []}], "instances[0]: input 'item' is missing"),
        ("ranker", [{"history": [1], "item": i} for i in ([1], [1, 2])], "input 'item' is ragged"),
        (
            "scores",
            [{"series": s, "age": 1} for s in ([[1, 2]], [[1, 2], [3]])],
            "instances[1]: input 'series' is ragged: at [1][1] it has a list of 1, but at [1][0]",
        ),
        (
            "scores",
            [{"series": s, "age": 1} for s in ([[1, 2]], [[1, 2, 3]])],
            "instances[1]: input 'series' has shape [1, 1, 3]; expected [n, t, 2]",
        ),
        ("one_row", [[1], [2, 3]], "input 'x' is ragged"),
        ("time_first", [[1], [2, 3]], '"instances" are stacked on axis 0, but that is not'),
    ],
)
def test_mistakes(served, model, instances, start):
    with refused(400) as caught:
        predict(served, model, instances)
    assert caught.value.message.startswith(start)


def test_an_output_without_rows_must_be_left_out(served):
    with refused(400, "output 'sum' is float32[], which is not a row"):
        predict(served, "sums", [[1], [2, 3]])
    assert predict(served, "sums", [[1], [2, 3]], output_filter=["y"]) == [[-1], [-2, -3]]


def test_the_column_form_stays_whole(served):
    with refused(400, "input 'x' is ragged"):
        checked(served.http.post("/v1/models/series:predict", json={"inputs": [[1], [2, 3]]}))


@pytest.mark.parametrize("path", ["/invocations", "/score", "/v1/models/ranker:regress"])
def test_the_example_of_the_docs_on_each_route(served, path):
    section = (ROOT / "docs/calling.md").read_text().partition("## Rows of unequal length")[2]
    body = json.loads(re.search(r"```json\n(.*?)```", section, re.S)[1])
    predictions = checked(served.http.post(path, json=body)).json()["predictions"]
    assert_lone_answers(RANKER, body["instances"], predictions, np.int64)
    body["instances"][1]["history"] = ["four"]
    assert served.http.post(path, json=body).json()["error"] == (
        "instances[1]: input 'history' at [1][0] is the text 'four'; expected an integer (int64)"
    )


CODEC = PlainCodec(max_values=10**7)
UNMERGED = ModelConfig(batching=BatchingConfig("off"))


def in_engine(folder, scenario, config, **settings):
    async def main():
        async with serving(zoo.save(SERIES, folder / "model.onnx"), config, **settings) as engine:

            def call(rows):
                return Call(engine, CODEC, {"instances": rows, "output_filter": ["negated"]})

            return await scenario(call, engine._registry.find("", "").scheduler)

    return asyncio.run(main())


def test_requests_of_one_form_in_one_turn_each_get_their_answer(tmp_path):
    uneven, other, even = [[1], [2, 3, 4]], [[5, 6, 7], [8]], [[1, 2], [3, 4]]

    async def scenario(call, _):
        for bodies in ([uneven, other, even], [even, uneven, other]):
            for rows, each in zip(bodies, list(map(call, bodies)), strict=True):
                assert await each.ended == {"predictions": [[-x for x in row] for row in rows]}

    in_engine(tmp_path, scenario, ModelConfig())


def test_more_rows_than_the_queue_takes(tmp_path):
    async def scenario(call, _):
        return await call([[1], [2, 3]] * 100).ended

    reply = in_engine(tmp_path, scenario, ModelConfig(queue=QueueConfig(max_requests=2)))
    assert reply == {"predictions": [[-1], [-2, -3]] * 100}


@pytest.mark.parametrize(
    ("config", "settings", "kinds", "words"),
    [
        (UNMERGED, {"max_reply_bytes": 1000}, {TooLarge}, "--max-reply-bytes"),
        # The queue refuses a row that is late, if it sees so before the request's timer goes off.
        (UNMERGED, {"request_timeout_s": 0.2}, {DeadlineExceeded, TooBusy}, "0.2 seconds"),
        (ModelConfig(max_batch_size=8), {}, {InvalidInput}, "max_batch_size is 8"),
    ],
)
def test_a_limit_holds_for_the_whole_request_and_ends_its_runs(
    tmp_path, config, settings, kinds, words
):
    async def scenario(call, scheduler):
        error = await call([[1], [2, 3]] * 50_000).ended
        assert type(error) in kinds and words in str(error)
        assert scheduler.depth() == 0 and runs_of(scheduler) < 50_000

    in_engine(tmp_path, scenario, config, **settings)


def runs_of(scheduler):
    return sum(each.count for each in scheduler.statistics.runs_by_rows.values())


def test_others_are_answered_meanwhile_and_a_caller_who_leaves_takes_its_rows_along(tmp_path):
    async def scenario(call, scheduler):
        long = call([[1], [2, 3]] * 10_000)
        while not runs_of(scheduler):
            await asyncio.sleep(0.001)
        assert await call([[4], [5, 6]]).ended == {"predictions": [[-4], [-5, -6]]}
        assert not long.ended.done()
        long.abandon()
        long.permit.release()
        await asyncio.gather(*(call([[1]]).ended for _ in range(2)))
        runs_before = runs_of(scheduler)
        await call([[1]]).ended
        assert runs_of(scheduler) == runs_before + 1 < 20_000

    in_engine(tmp_path, scenario, UNMERGED)
