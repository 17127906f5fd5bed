"""Batching in a real server."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import exports, v2, zoo
from support.clients import CLIENTS
from support.crowd import assert_each_gets_its_own_answer
from support.folders import write
from support.reference import open_session
from support.server import Server, wait_until
from support.stubs import InferenceStub


def embedder():
    """Pools under its mask, so padding changes nothing; and rejects an id of 1000 or more."""
    model = zoo.from_text("""g (int64[batch, length] ids, int64[batch, length] attention_mask)
            => (float[batch, length, 64] tokens, float[batch, 64] pooled) {
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        tokens = Gather(table, ids)
        mask = Cast<to = 1>(attention_mask)
        weights = Unsqueeze(mask, two)
        kept = Mul(tokens, weights)
        pooled = ReduceSum<keepdims = 0>(kept, one)
    }""")
    table = np.random.default_rng(0).standard_normal((1000, 64), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    return model


def ignoring_the_mask():
    model = embedder()
    model.graph.node[-1].input[0] = "tokens"
    return model


def giving_a_label():
    model = ignoring_the_mask()
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["pooled"], ["label"], axis=1))
    del model.graph.output[:]
    model.graph.output.add(name="label")
    return model


def averaging_pairs():
    """An odd request's last token is left out alone, and would be paired with the padding."""
    model = embedder()
    del model.graph.node[-1], model.graph.output[0]
    model.graph.node.extend(
        zoo.from_text("""g () => () {
            channels = Transpose<perm = [0, 2, 1]>(kept)
            flags = Transpose<perm = [0, 2, 1]>(weights)
            pairs = AveragePool<kernel_shape = [2], strides = [2]>(channels)
            shares = AveragePool<kernel_shape = [2], strides = [2]>(flags)
            total = ReduceSum<keepdims = 0>(pairs, two)
            count = ReduceSum<keepdims = 0>(shares, two)
            pooled = Div(total, count)
        }""").graph.node
    )
    return model


LARGEST = zoo.from_text(
    "g (float[n, 9] x) => (float[n] y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }", 13
)
QUANTISED = zoo.from_text("""g (float[n, 4] x) => (float[n, 4] y) {
    [q1] q, scale, zero = DynamicQuantizeLinear(x)
    y = DequantizeLinear(q, scale, zero)
}""")
MODELS = {
    "embedder": (embedder(), "batching: {max_delay_ms: 3}"),
    "maskless": (ignoring_the_mask(), ""),
    "label": (giving_a_label(), ""),
    "unwarmed": (embedder(), "{warmup: off, batching: on}"),
    "pairs": (averaging_pairs(), "batching: {mode: on, max_delay_ms: 3}"),
    "largest": (LARGEST, "batching: on"),
    "quantised": (QUANTISED, ""),
    "forced": (zoo.MODELS["unique"], "batching: {mode: on, max_rows: 2, max_delay_ms: 5000}"),
    "guarded": (QUANTISED, "batching: safe"),
    "always": (embedder(), "{batching: safe, placement: process}"),
    "switched_off": (zoo.MODELS["arithmetic"], "batching: off"),
    "category": (zoo.MODELS["category"], ""),
    "forest": (exports.classifier(), ""),
    "lightgbm": (exports.lightgbm(), ""),
    "tfidf": (exports.tfidf(), ""),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    models = tmp_path_factory.mktemp("batching")
    for name, (model, config) in MODELS.items():
        zoo.save(model, models / f"{name}.onnx")
        write(models / f"{name}.yaml", config)
    with Server(models) as server:
        yield server


def verdict(server, name):
    return server.http.get(f"/v1/models/{name}/metadata").json()["batching"]


@pytest.mark.parametrize("name", ["embedder", "maskless", "forest", "lightgbm", "tfidf"])
def test_accepted_models(served, name):
    assert verdict(served, name)["safe"]


def test_the_verdict_and_its_reason_are_shown(served):
    reason = "node 'q1' (DynamicQuantizeLinear) takes one scale from all rows"
    expected = {"mode": "auto", "safe": False, "active": False, "pads": False, "reason": reason}
    assert verdict(served, "quantised") == expected | {"padding_reason": ""}
    assert f"batching off: {reason}" in served.output()
    assert not verdict(served, "switched_off")["active"]


def test_a_safe_model_starts_out_merging_and_the_mode_safe_keeps_the_proof(served):
    for name in ("embedder", "forest", "always"):
        found = verdict(served, name)
        assert (found["active"], found["reason"]) == (True, "rows are independent")
    assert verdict(served, "always")["mode"] == "safe" and verdict(served, "always")["pads"]
    assert verdict(served, "guarded") == verdict(served, "quantised") | {"mode": "safe"}


def test_padding_is_used_only_where_the_graph_shows_it_harmless(served):
    assert verdict(served, "embedder")["pads"]
    for name in ("maskless", "label", "pairs"):
        assert verdict(served, name)["safe"] and not verdict(served, name)["pads"]
    assert "not padded: a AveragePool node has no rule that shows it to ignore" in served.output()


def test_real_requests_of_one_token_are_enough_to_probe_padding(served):
    for token in (3, 4):
        CLIENTS["v2-grpc-raw"](served).infer(
            "unwarmed", {"ids": np.array([[token]]), "attention_mask": np.array([[1]])}
        )
    wait_until(lambda: verdict(served, "unwarmed")["pads"])


def answers_at_once(server, name, requests):
    infer = InferenceStub(server.channel).ModelInfer
    with server.only_running(None):  # Or a quick worker might answer each before the next is sent.
        calls = [infer.future(v2.grpc_request(name, each)) for each in requests]
    return [v2.grpc_outputs(call.result()) for call in calls]


def test_pooling_by_pairs_gives_lone_answers_at_every_length(served):
    random, session = np.random.default_rng(0), open_session(averaging_pairs())
    ids = [random.integers(1, 1000, (1, length)) for length in random.integers(5, 13, 200)]
    requests = [{"ids": each, "attention_mask": np.ones_like(each)} for each in ids]
    for request, outputs in zip(requests, answers_at_once(served, "pairs", requests), strict=True):
        np.testing.assert_allclose(outputs["pooled"], session.run(None, request)[0], atol=1e-5)
    statistics = served.http.get("/v2/models/pairs/stats").json()["model_stats"][0]
    assert statistics["execution_count"] < statistics["inference_count"]


def test_a_nan_gets_its_lone_answer_in_any_company(served):
    random, session = np.random.default_rng(0), open_session(LARGEST)
    rows = random.standard_normal((600, 1, 9), np.float32)
    rows[::7, 0][np.arange(86), random.integers(0, 9, 86)] = np.nan
    requests = [{"x": row.copy()} for row in rows]  # Alignment matters too.
    for request, outputs in zip(
        requests, answers_at_once(served, "largest", requests), strict=True
    ):
        np.testing.assert_array_equal(outputs["y"], session.run(None, request)[0])
    statistics = served.http.get("/v2/models/largest/stats").json()["model_stats"][0]
    assert statistics["execution_count"] < statistics["inference_count"]


def test_where_synthetic_rows_are_rejected_real_ones_are_probed(served):
    assert "waits for" in verdict(served, "category")["reason"]
    for text in "aab":
        assert not verdict(served, "category")["safe"]
        CLIENTS["plain-json"](served).infer("category", {"x": np.array([text], object)})
    wait_until(lambda: verdict(served, "category")["safe"])


def test_forced_batching_is_turned_off_by_a_wrong_row_count(served):
    request = v2.grpc_request("forced", {"x": np.float32([7])})
    calls = [InferenceStub(served.channel).ModelInfer.future(request) for _ in range(2)]
    assert [v2.grpc_outputs(call.result())["y"].tolist() for call in calls] == [[7], [7]]
    wait_until(lambda: not verdict(served, "forced")["active"])
    served.wait_for_log("batching is now off")


def sentences(random):
    ids = random.integers(1, 1000, (random.integers(1, 3), random.integers(6, 25)))
    return {"ids": ids, "attention_mask": np.ones_like(ids) * (random.random() > 0.1)}


def test_a_crowd_of_callers(served):
    def spoil(inputs):
        return inputs | {"ids": inputs["ids"] + 1000}

    assert_each_gets_its_own_answer(
        served, "embedder", open_session(embedder()), sentences, spoil, 640
    )
